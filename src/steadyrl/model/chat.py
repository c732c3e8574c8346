"""The one place where messages become token ids, and sampled ids become text."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from steadyrl.core.episodes import Message, Prompt, Task, TokenIds, Turn, text_of
from steadyrl.core.errors import InputError, SteadyError, first_line
from steadyrl.core.images import ImageRef
from steadyrl.core.recipe import Data
from steadyrl.model.image_reader import ImageSizeError
from steadyrl.model.info import ModelInfo
from steadyrl.tasks.messages import template_source

_TOKENS_BEYOND_BYTES = 16  # a BOS token, and the spaces that some tokenizers put after special tokens
_REPLY_MARKER = "7q0reply0q7"  # marks where a reply ends in what a template renders
_FIRST_TURN: tuple[Message, ...] = ({"role": "user", "content": "a"}, {"role": "assistant", "content": _REPLY_MARKER})


class UnusableImage(InputError):
    def __init__(self, place: str, reason: str) -> None:
        super().__init__(f"{place}: {reason}. Crop or replace it.")
        self.reason = reason


class Chat:
    def __init__(self, info: ModelInfo, data: Data, stop_tokens: Sequence[str] = ()) -> None:
        self.tokenizer = tokenizer = info.tokenizer
        self.context_tokens, self._max_prompt_tokens = info.context_tokens, data.max_prompt_tokens
        self._images, self.sees_images = info.images, info.images is not None
        if data.chat_template is not None:
            tokenizer.chat_template = template_source(data.chat_template)  # so it is also saved with the model
        if info.images:
            info.images.processor.chat_template = tokenizer.chat_template
        if data.chat and not tokenizer.chat_template:
            raise InputError("data.chat is true, but the model has no chat template. Give one in data.chat_template.")
        self.templated = bool(tokenizer.chat_template) and data.chat is not False
        self._template_args: dict[str, Any] = dict(data.chat_template_args)
        bos = tokenizer.bos_token_id
        # A processor adds what its template leaves out; a text model's template is taken at its word.
        self._adds_bos = bool(info.images or not self.templated) and bos is not None and tokenizer.encode("a")[0] == bos
        self.stop_ids = info.stop_ids | {self._single_id(token) for token in stop_tokens}
        self.image_ids = info.images.placeholder_ids if info.images else frozenset()
        added = tokenizer.added_tokens_decoder.items()
        control = [token.content for id_, token in added if token.special or id_ in self.image_ids]
        self._control = re.compile("|".join(re.escape(text) for text in control if text[1:]) or "(?!)")

    def _single_id(self, token: str) -> int:
        ids = self.tokenizer.encode(token, add_special_tokens=False)
        if len(ids) != 1:
            raise InputError(f"sampling.stop_tokens has {token!r}, which is {len(ids)} tokens. Give single tokens.")
        return int(ids[0])

    def max_prompt_tokens(self, new_tokens: int) -> int | None:
        room = None if self.context_tokens is None else self.context_tokens - new_tokens
        return min((limit for limit in (self._max_prompt_tokens, room) if limit is not None), default=None)

    def render(self, task: Task) -> Prompt:
        return self.render_messages(task.messages, task.images, task.place)

    def render_messages(self, messages: Sequence[Message], images: tuple[ImageRef, ...], place: str) -> Prompt:
        with self._rendering(place, images):
            text = self._text(messages)
            ids = self._encode(text, images)
        if self._adds_bos and ids[:1] != (self.tokenizer.bos_token_id,):
            return Prompt(self.tokenizer.bos_token + text, (self.tokenizer.bos_token_id, *ids), images)
        return Prompt(text, ids, images)

    def extend(self, turn: Turn, messages: Sequence[Message], images: tuple[ImageRef, ...], place: str) -> Prompt:
        """The next prompt of a transcript. The reply keeps its sampled ids, and only what follows it is encoded."""
        with self._rendering(place, images):
            if self.templated:
                _, found, text = self._text([*_FIRST_TURN, *messages]).partition(_REPLY_MARKER)
                if not found:
                    raise ValueError("the chat template leaves the assistant's replies out. Set env.context: fresh.")
            else:
                text = f"\n\n{self._text(messages)}\n\n"
            ids = self._encode(text, images)
        reply = self._spell(turn.sampled_ids)
        if turn.stop_reason == "stop" and ids[:1] == turn.sampled_ids[-1:]:  # the separator has begun
            ids, reply = ids[1:], self._spell(turn.spoken_ids)
        before = turn.prompt
        return Prompt(before.text + reply + text, before.ids + turn.sampled_ids + ids, before.images + images)

    def only_appends(self) -> bool:
        """Whether the template shows an earlier turn just as it was sampled. Some drop its thinking, for one."""
        with self._rendering("env.context is transcript", ()):
            asked = _FIRST_TURN[0]
            return not self.templated or self._text([*_FIRST_TURN, asked]).startswith(self._text([asked]))

    def defused(self, message: Message) -> Message:
        """For text from an environment or the model: a control token spelled in it stays text."""

        def defuse(text: str) -> str:
            text = text.encode(errors="replace").decode()
            return self._control.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

        content = message["content"]
        if isinstance(content, str):
            return {**message, "content": defuse(content)}
        return {**message, "content": [p | {"text": defuse(p["text"])} if "text" in p else p for p in content]}

    def tokens_if_over(self, task: Task, max_tokens: int | None) -> int | None:
        """The prompt's length, images included, if it is over the limit. Text too short to be is not tokenized."""
        with self._rendering(task.place, task.images):
            text = self._expanded(self._text(task.messages), task.images)
        if max_tokens is None or (text.isascii() and len(text) + _TOKENS_BEYOND_BYTES <= max_tokens):
            return None
        tokens = len(self.render(task).ids)
        return tokens if tokens > max_tokens else None

    def decode(self, ids: Sequence[int]) -> str:
        return cast(str, self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def save(self, folder: Path) -> None:
        if self._images:
            self._images.save(folder)
        else:
            self.tokenizer.save_pretrained(folder)

    def _spell(self, ids: TokenIds) -> str:
        return cast(str, self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    @contextmanager
    def _rendering(self, place: str, images: Sequence[ImageRef]) -> Iterator[None]:
        if images and not self._images:
            raise InputError(
                f"{place}: the prompt has images, and the model is loaded for text alone. Choose a vision model, such "
                "as HuggingFaceTB/SmolVLM-256M-Instruct; if this is one, set model.vision: true."
            )
        try:
            yield
        except SteadyError:
            raise
        except ImageSizeError as error:
            raise UnusableImage(place, str(error)) from None
        except Exception as error:  # a chat template raises what it likes
            raise InputError(f"{place}: cannot render the prompt: {first_line(error)}") from None

    def _text(self, messages: Sequence[Message]) -> str:
        text = self._templated_text(messages) if self.templated else self._plain_text(messages)
        text.encode()  # JSON can spell half a surrogate pair, which no tokenizer takes
        if not text.strip():
            raise ValueError("it renders as nothing. Check data.chat_template.")
        return text

    def templated_messages(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """A vision model's template expects lists of parts, and a text model's expects text."""

        def content(message: Message) -> Any:
            if self._images is None:
                return text_of(message)
            return [{"type": "text", "text": text}] if isinstance(text := message["content"], str) else text

        return [{**message, "content": content(message)} for message in messages]

    def _templated_text(self, messages: Sequence[Message]) -> str:
        begun = messages[-1]["role"] == "assistant"  # the row starts the reply, and the model carries it on
        text = self.tokenizer.apply_chat_template(
            self.templated_messages(messages),
            tokenize=False,
            add_generation_prompt=not begun,
            continue_final_message=begun,
            **self._template_args,
        )
        return cast(str, text)

    def _plain_text(self, messages: Sequence[Message]) -> str:
        if [message["role"] for message in messages] not in (["user"], ["system", "user"]):
            raise ValueError("it is a conversation, and no chat template is in use. Give one in data.chat_template.")
        text = "\n\n".join(map(text_of, messages))
        return text.replace("<image>", self._images.placeholder) if self._images else text

    def _expanded(self, text: str, images: Sequence[ImageRef]) -> str:
        return self._images.expand(text, images) if self._images else text

    def _encode(self, text: str, images: Sequence[ImageRef]) -> TokenIds:
        return tuple(self.tokenizer.encode(self._expanded(text, images), add_special_tokens=False, verbose=False))
