"""`steadyrl.train` behind the constructor of TRL's GRPOTrainer, so that a TRL script changes only its import."""

import copy
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from steadyrl.api import evaluate, train
from steadyrl.backends.trl.options import require_trl
from steadyrl.core.errors import InputError
from steadyrl.core.recipe import Model
from steadyrl.core.recipe_file import load_recipe
from steadyrl.core.results import Evaluation, RunResult
from steadyrl.core.run_folder import RunFolder
from steadyrl.training.arguments import ROWS_WITHOUT_PROMPTS
from steadyrl.training.callbacks import Callback
from steadyrl.training.hub import create_repository, upload


class GRPOTrainer:
    """Further keyword arguments go to `steadyrl.train`, such as `devices=2` or `sampling={"stop_strings": ...}`."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        *,
        peft_config: Any = None,
        quantization_config: Any = None,
        callbacks: Iterable[Callback] | None = None,
        **sections: Any,
    ) -> None:
        require_trl()
        from trl import GRPOConfig

        self.args = copy.copy(args or GRPOConfig())
        loading = self.args.model_init_kwargs = dict(self.args.model_init_kwargs or {})
        quantization_config = loading.pop("quantization_config", None) or quantization_config
        if quantization_config is not None and isinstance(model, str):
            model = _load_model(model, quantization_config=quantization_config, **loading)
        self._model, self._adds_adapter = model, peft_config is not None
        self.result: RunResult | None = None
        self.processing_class = processing_class
        if train_dataset is None and sections.get("environment_factory"):
            if self.args.max_steps <= 0:
                raise InputError("Without a train_dataset, nothing says how long to train. Set max_steps.")
            train_dataset = ROWS_WITHOUT_PROMPTS
        train_dataset = list(train_dataset) if isinstance(train_dataset, Iterator) else train_dataset
        rows = train_dataset[:1].to_dict("records") if hasattr(train_dataset, "iterrows") else train_dataset
        first_row = next(iter(rows or ()), None)
        sections = {name: value for name, value in sections.items() if value not in (None, (None, None))}
        has_tools = sections.get("tools") or sections.get("environment_factory")
        data = {"train": train_dataset, "eval": eval_dataset}
        if isinstance(first_row, Mapping) and isinstance(first_row.get("prompt"), str) and not has_tools:
            data["chat"] = False  # TRL gives a text prompt to the model as it is
        has_adapter = self._adds_adapter or hasattr(model, "get_base_model")
        spec = {"name": model, "lora": peft_config, "export": "adapter" if has_adapter else "merged"}
        if reward_processing_classes is not None:
            reward_funcs = _with_tokenizers(reward_funcs, reward_processing_classes)
        self._recipe: dict[str, Any] = {"model": spec, "data": data, "rewards": reward_funcs}
        self._options = {"tokenizer": processing_class, "callbacks": callbacks or (), "trainer": "steadyrl", **sections}

    def train(self, resume_from_checkpoint: bool | None = None, allow_changes: bool = False) -> RunResult:
        """As in TRL, a model that was passed loaded has the trained weights afterwards."""
        if not isinstance(resume_from_checkpoint, bool | None):
            raise InputError(
                "A run goes on from the last checkpoint in its output_dir. Pass resume_from_checkpoint=True."
            )
        resume = bool(resume_from_checkpoint)
        if self._adds_adapter and hasattr(self._model, "get_base_model"):  # from the last call
            self._model = self._model.unload()
        self.result = train(
            self._recipe, resume=resume, allow_changes=allow_changes, trl_config=self.args, **self._options
        )
        if not isinstance(self._model, str):
            self._take_weights(self.result.final)
        return self.result

    def evaluate(self) -> Evaluation:
        """Scores the trained model on `eval_dataset`."""
        objects: Any = {key: self._recipe[key] for key in ("data", "rewards")}
        objects |= {key: self._options[key] for key in ("tools", "environment_factory", "env") if key in self._options}
        model = {"name": self.model, "lora": None, "adapter": None, "export": "merged", "quantization": None}
        return evaluate(self._final().parent, model=model, tokenizer=self.processing_class, **objects)

    @property
    def model(self) -> Any:
        return _load(self._final()) if isinstance(self._model, str) else self._model

    @property
    def state(self) -> SimpleNamespace:
        lines = list(RunFolder(self.result.folder).read("metrics")) if self.result else []
        return SimpleNamespace(global_step=self.result.steps if self.result else 0, log_history=lines)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"steadyrl's GRPOTrainer has no {name}. Its `result` has the run folder and the metrics.")

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        final, folder = self._final(), Path(output_dir or self._final().parent)
        if folder.resolve() != final.resolve():
            (folder / "adapter_config.json").unlink(missing_ok=True)  # an earlier adapter's would hide a whole model
            shutil.copytree(final, folder, dirs_exist_ok=True)

    def push_to_hub(self, **_card_fields: Any) -> str:
        name = self.args.hub_model_id or Path(self.args.output_dir).name
        return upload(self._final(), create_repository(name, private=self.args.hub_private_repo is not False))

    def _final(self) -> Path:
        if self.result is None:
            raise InputError("Nothing has been trained yet. Call train() first.")
        return self.result.final

    def _take_weights(self, final: Path) -> None:
        import peft

        if self._adds_adapter:
            self._model = peft.PeftModel.from_pretrained(self._model, final)
        elif isinstance(self._model, peft.PeftModel):
            weights = peft.load_peft_weights(str(final), device="cpu")
            peft.set_peft_model_state_dict(self._model, weights, self._model.active_adapter)
        else:
            trained = dict(_load(final).named_parameters(remove_duplicate=False))
            for name, weight in self._model.named_parameters():  # in float32, since bfloat16 would lose small updates
                weight.data = trained[name].data.to(weight.device, copy=True)


def _with_tokenizers(rewards: Any, tokenizers: Any) -> list[Any]:
    rewards, tokenizers = (list(one) if isinstance(one, list | tuple) else [one] for one in (rewards, tokenizers))
    if len(rewards) != len(tokenizers):
        raise InputError(f"reward_processing_classes has {len(tokenizers)} entries for {len(rewards)} rewards.")
    if any(isinstance(reward, str) and tokenizer for reward, tokenizer in zip(rewards, tokenizers, strict=True)):
        raise InputError("A reward model that is named brings its own tokenizer. Pass it loaded, or give it None.")
    pairs = zip(rewards, tokenizers, strict=True)
    return [
        reward if tokenizer is None else {"function": reward, "tokenizer": tokenizer} for reward, tokenizer in pairs
    ]


def _load(final: Path) -> Any:
    """An adapter gets its base as that was trained."""
    import peft

    if not (final / "adapter_config.json").exists():
        return _load_model(final)
    spec = load_recipe(final.parent / "recipe.yaml").model
    return peft.PeftModel.from_pretrained(_load_model(spec.name, **_loading_arguments(spec)), final)


def _loading_arguments(spec: Model) -> dict[str, Any]:
    from transformers import BitsAndBytesConfig

    from steadyrl.model.info import hub_arguments

    arguments = hub_arguments(spec)
    if spec.quantization:
        arguments["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=spec.quantization)
    return arguments


def _load_model(name: str | Path, **arguments: Any) -> Any:
    from transformers import AutoConfig

    from steadyrl.model.info import loading
    from steadyrl.model.parts import auto_class

    of_hub = {key: arguments[key] for key in ("revision", "trust_remote_code") if key in arguments}
    with loading(f"the model {name}"):
        return auto_class(AutoConfig.from_pretrained(name, **of_hub)).from_pretrained(name, **arguments)
