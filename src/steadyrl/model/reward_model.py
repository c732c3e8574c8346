"""A sequence classifier as a reward: it reads the conversation in its own chat template, and its logit is the score."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from steadyrl.core.errors import InputError, first_line
from steadyrl.core.findings import Notify
from steadyrl.core.recipe import Recipe, RewardModelArgs, RewardSpec
from steadyrl.core.text import counted
from steadyrl.model.info import loading
from steadyrl.model.memory import BatchLimit, out_of_memory_as
from steadyrl.model.precision import choose_device, choose_dtype
from steadyrl.tasks.rewards.records import Call, Failure, Needs, RewardInput, Score, Scores

TOKENS_PER_PASS = 8192  # under `auto`
_Encoded = dict[str, list[int]]


class RewardModel:
    """A Runner, in the trainer's own process."""

    needs = Needs((), in_every_row=False, whole_batch=True, is_async=False)
    needs_main_thread = True

    def __init__(self, spec: RewardSpec, recipe: Recipe, objects: Mapping[str, Any], notify: Notify) -> None:
        args, given = RewardModelArgs.model_validate(spec.args), objects.get(spec.function)
        hub = {"revision": args.revision or "main", "trust_remote_code": args.trust_remote_code}
        self._model = _load(spec.function, args, recipe, hub) if given is None else given
        config = self._model.config
        self._label = _label_index(config, args.label)
        self._tokenizer = objects.get(f"{spec.function}:tokenizer") or _load_tokenizer(config.name_or_path, hub)
        self._templated = bool(self._tokenizer.chat_template) and recipe.data.chat is not False
        self._template_args = recipe.data.chat_template_args
        self._text_config = config.get_text_config()
        pad_ids = (getattr(self._text_config, "pad_token_id", None), self._tokenizer.pad_token_id)
        self._pad_id = next((id_ for id_ in pad_ids if id_ is not None), self._tokenizer.eos_token_id)
        self._context_tokens = getattr(self._text_config, "max_position_embeddings", None) or math.inf
        if hasattr(getattr(self._model.base_model, "embeddings", None), "padding_idx"):  # RoBERTa counts from there
            self._context_tokens -= self._model.base_model.embeddings.padding_idx + 1
        self._limit = BatchLimit("experience_micro_batch", recipe.memory.experience_micro_batch, notify)
        self.dtype: torch.dtype = self._model.dtype

    def submit(self, call: Call, timeout_seconds: float) -> None:
        self._call = call

    def result(self) -> Scores | Failure:
        encoded = list(map(self._encode, self._call.samples))
        usable = {index: row for index, row in enumerate(encoded) if not isinstance(row, Failure)}
        indices = sorted(usable, key=lambda index: -len(usable[index]["input_ids"]))  # so that little is padded
        rows = [usable[index] for index in indices]

        def score(size: int) -> list[float]:
            return [one for first in range(0, len(rows), size) for one in self._logits(rows[first : first + size])]

        estimate = max(1, TOKENS_PER_PASS // len(rows[0]["input_ids"])) if rows else 1
        values = dict(zip(indices, self._limit.run(score, max(1, len(rows)), estimate), strict=True))
        return [row if isinstance(row, Failure) else _as_score(values[index]) for index, row in enumerate(encoded)]

    def close(self) -> None:
        """There is no process to end."""

    def _encode(self, sample: RewardInput) -> _Encoded | Failure:
        messages, tokenizer = [*sample.shown_prompt, *sample.shown_replies], self._tokenizer
        asked, answered = "\n\n".join(message["content"] for message in messages[:-1]), messages[-1]["content"]
        try:
            if self._templated:
                text = tokenizer.apply_chat_template(messages, tokenize=False, **self._template_args)
                row = tokenizer(text, add_special_tokens=False, verbose=False)
            elif tokenizer.sep_token:  # an encoder, which takes the two as a pair
                row = tokenizer(asked, answered, verbose=False)
            else:
                row = tokenizer(asked + answered, add_special_tokens=False, verbose=False)
        except Exception as error:  # a chat template raises what it likes
            return Failure(f"cannot render the conversation: {first_line(error)}", "Choose another reward model")
        tokens = len(row["input_ids"])
        if not 0 < tokens <= self._context_tokens:
            fix = "Lower sampling.max_new_tokens, or set on_error: skip for this reward"
            return Failure(f"reads 1 to {self._context_tokens} tokens, and the conversation has {tokens}", fix)
        return {"attention_mask": [1] * tokens, **row}

    @torch.no_grad()
    def _logits(self, rows: Sequence[_Encoded]) -> list[float]:
        inputs = {}
        for name in rows[0]:
            columns = [torch.tensor(row[name], device=self._model.device) for row in rows]
            padding = self._pad_id if name == "input_ids" else 0
            inputs[name] = pad_sequence(columns, batch_first=True, padding_value=padding)
        with self._ready():
            return list(self._model(**inputs).logits[:, self._label].double().tolist())

    @contextmanager
    def _ready(self) -> Iterator[None]:
        """A model that was passed in is left as it was. transformers finds a row's end by the config's padding id."""
        was_training, pad_id = self._model.training, getattr(self._text_config, "pad_token_id", None)
        self._model.eval()
        self._text_config.pad_token_id = self._pad_id
        try:
            yield
        finally:
            self._model.train(was_training)
            self._text_config.pad_token_id = pad_id


@out_of_memory_as("while loading a reward model. Use a smaller one, or set its args.device to cpu")
def _load(name: str, args: RewardModelArgs, recipe: Recipe, hub: Mapping[str, Any]) -> Any:
    recipe = recipe.changed(model={"device": args.device or recipe.model.device, "dtype": args.dtype or "auto"})
    device = choose_device(recipe.model)
    with loading(f"the reward model {name}"):
        model, report = AutoModelForSequenceClassification.from_pretrained(
            name, dtype=choose_dtype(recipe, device), output_loading_info=True, **hub
        )
    if report["missing_keys"]:
        raise InputError(
            f"{name} lacks {min(report['missing_keys'])}, so it is no trained reward model, and its scores would be "
            "random. To have a chat model grade answers, use the reward `judge`."
        )
    return model.to(device)


def _load_tokenizer(source: str, hub: Mapping[str, Any]) -> Any:
    if not source:
        raise InputError("its tokenizer is unknown. Pass {'function': model, 'tokenizer': tokenizer}.")
    if Path(source).is_dir() and not any(Path(source).glob("tokenizer*")):
        raise InputError(f"{source} holds no tokenizer. Save it beside the weights.")
    with loading(f"the tokenizer of {source}"):
        return AutoTokenizer.from_pretrained(source, **hub)


def _label_index(config: Any, label: str | int | None) -> int:
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    if label is None and len(names) == 1:
        return 0
    if label in names:
        return names.index(str(label))
    if isinstance(label, int) and 0 <= label < len(names):
        return label
    listed = ", ".join(names[:20])
    raise InputError(f"the model has {counted(len(names), 'label')} ({listed}). Name the one to use in args.label.")


def _as_score(logit: float) -> Score | Failure:
    return Score(logit) if math.isfinite(logit) else Failure(f"gave {logit}", "Set its args.dtype to float32")
