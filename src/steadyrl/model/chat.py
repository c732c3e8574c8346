"""The one place where messages become token ids, and sampled ids become text."""

from collections.abc import Sequence
from typing import Any, cast

from steadyrl.core.episodes import Message, Prompt, Task
from steadyrl.core.errors import InputError, first_line
from steadyrl.core.recipe import Data
from steadyrl.model.card import ModelCard
from steadyrl.tasks.messages import template_source

_TOKENS_BEYOND_BYTES = 16  # a BOS token, and the spaces that some tokenizers put after special tokens


class Chat:
    def __init__(self, card: ModelCard, data: Data, stop_tokens: Sequence[str] = ()) -> None:
        self.tokenizer = tokenizer = card.tokenizer
        if data.chat_template is not None:
            tokenizer.chat_template = template_source(data.chat_template)  # so it is also saved with the model
        if data.chat and not tokenizer.chat_template:
            raise InputError("data.chat is true, but the model has no chat template. Give one in data.chat_template.")
        self._templated = bool(tokenizer.chat_template) and data.chat is not False
        self._template_args: dict[str, Any] = dict(data.chat_template_args)
        bos = tokenizer.bos_token_id
        self._adds_bos = not self._templated and bos is not None and tokenizer.encode("a")[0] == bos
        self.stop_ids = card.stop_ids | {self._single_id(token) for token in stop_tokens}

    def _single_id(self, token: str) -> int:
        if len(ids := self.tokenizer.encode(token, add_special_tokens=False)) != 1:
            raise InputError(f"sampling.stop_tokens has {token!r}, which is {len(ids)} tokens. Give single tokens.")
        return int(ids[0])

    def render(self, task: Task) -> Prompt:
        return self._encode(self._text(task))

    def tokens_if_over(self, task: Task, max_tokens: int | None) -> int | None:
        """The prompt's length if it is over the limit. Text too short to be over is not tokenized."""
        text = self._text(task)
        if max_tokens is None or (text.isascii() and len(text) + _TOKENS_BEYOND_BYTES <= max_tokens):
            return None
        tokens = len(self._encode(text).ids)
        return tokens if tokens > max_tokens else None

    def decode(self, ids: Sequence[int]) -> str:
        return cast(str, self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _text(self, task: Task) -> str:
        try:
            text = self._templated_text(task.messages) if self._templated else _plain_text(task.messages)
            text.encode()  # JSON can spell half a surrogate pair, which no tokenizer takes
        except Exception as error:  # a chat template raises what it likes
            raise InputError(f"{task.place}: cannot render the prompt: {first_line(error)}") from None
        if not text.strip():
            raise InputError(f"{task.place}: the prompt renders as nothing. Check data.chat_template.")
        return text

    def _templated_text(self, messages: Sequence[Message]) -> str:
        begun = messages[-1]["role"] == "assistant"  # the row starts the reply, and the model carries it on
        text = self.tokenizer.apply_chat_template(
            [dict(message) for message in messages],
            tokenize=False,
            add_generation_prompt=not begun,
            continue_final_message=begun,
            **self._template_args,
        )
        return cast(str, text)

    def _encode(self, text: str) -> Prompt:
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if self._adds_bos and ids[:1] != [self.tokenizer.bos_token_id]:
            return Prompt(self.tokenizer.bos_token + text, (self.tokenizer.bos_token_id, *ids))
        return Prompt(text, tuple(ids))


def _plain_text(messages: Sequence[Message]) -> str:
    if [message["role"] for message in messages] not in (["user"], ["system", "user"]):
        raise ValueError("it is a conversation, and no chat template is in use. Give one in data.chat_template.")
    return "\n\n".join(message["content"] for message in messages)
