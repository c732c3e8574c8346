"""The one place where messages become token ids."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any, cast

from steadyrl.core.episodes import Images, Message, Prompt, Task, TokenIds, ToolCall, ToolSchema, Turn, text_of
from steadyrl.core.errors import InputError, SteadyError, first_line
from steadyrl.core.recipe import Data
from steadyrl.model.image_reader import ImageSizeError
from steadyrl.model.info import ModelInfo
from steadyrl.model.replies import ReplyReader
from steadyrl.tasks.row_template import template_source

_TOKENS_BEYOND_BYTES = 16  # a BOS token, and the spaces that some tokenizers put after special tokens
_CHARACTERS_PER_TOKEN = 8  # more than nearly any text has
# These mark where a message's text is in what a template renders.
ASKED, ANSWERED = "7q0asked0q7", "7q0reply0q7"
FIRST_TURN: tuple[Message, ...] = ({"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWERED})


class UnusableImage(InputError):
    def __init__(self, place: str, reason: str) -> None:
        super().__init__(f"{place}: {reason}. Crop or replace it.")
        self.reason = reason


class Chat:
    def __init__(self, info: ModelInfo, data: Data, stop_tokens: Sequence[str] = ()) -> None:
        self.tokenizer = tokenizer = info.tokenizer
        self.context_tokens, self._max_prompt_tokens = info.context_tokens, data.max_prompt_tokens
        self._images, self.sees_images, self._processor_files = info.images, bool(info.images), info.processor_files
        if data.chat_template is not None:
            tokenizer.chat_template = template_source(data.chat_template)  # so it is also saved with the model
        if info.images:
            info.images.processor.chat_template = tokenizer.chat_template
        if data.chat and not tokenizer.chat_template:
            raise InputError("data.chat is true, but the model has no chat template. Give one in data.chat_template.")
        self.templated = bool(tokenizer.chat_template) and data.chat is not False
        self._template_args: dict[str, Any] = dict(data.chat_template_args)
        # A vision model's template expects lists of parts, and some do so even when no image is shown.
        self._takes_parts = self.sees_images
        if self.templated and ASKED not in self.trial(FIRST_TURN[:1]):
            self._takes_parts = not self._takes_parts
            if ASKED not in self.trial(FIRST_TURN[:1]):
                self._takes_parts = self.sees_images
        bos = tokenizer.bos_token_id
        # A processor adds what its template leaves out; a text model's template is taken at its word.
        self._adds_bos = bool(info.images or not self.templated) and bos is not None and tokenizer.encode("a")[0] == bos
        self.stop_ids = info.stop_ids | {self._single_id(token) for token in stop_tokens}
        self.image_ids = info.images.placeholder_ids if info.images else frozenset()
        between_turns = self.trial([*FIRST_TURN, FIRST_TURN[0]]).partition(ASKED)[2]
        self.replies = ReplyReader(tokenizer, between_turns, info.stop_ids, self.stop_ids)
        self._added = added = tokenizer.added_tokens_decoder
        control = [token.content for id_, token in added.items() if token.special or id_ in self.image_ids]
        self._control = re.compile("|".join(re.escape(text) for text in control if text[1:]) or "(?!)")
        self._vocabulary = max(
            [info.config.get_text_config().vocab_size, *(id_ + 1 for id_ in info.new_tokens.values())]
        )

    def _single_id(self, token: str) -> int:
        ids = self.tokenizer.encode(token, add_special_tokens=False)
        if len(ids) != 1:
            raise InputError(
                f"sampling.stop_tokens has {token!r}, which is {len(ids)} tokens. Put it in sampling.stop_strings."
            )
        return int(ids[0])

    def max_prompt_tokens(self, new_tokens: int) -> int | None:
        room = None if self.context_tokens is None else self.context_tokens - new_tokens
        return min((limit for limit in (self._max_prompt_tokens, room) if limit is not None), default=None)

    def trial(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), is_over: bool = False) -> str:
        """What the template makes of these messages. Empty if there is none, or if it refuses them.

        A conversation that `is_over` asks for no further reply.
        """
        with suppress(Exception):
            return self.templated_text(messages, tools, is_over) if self.templated else ""
        return ""

    def render(self, task: Task) -> Prompt:
        return self.render_messages(self._as_written(task), task.images, task.place, task.tools)

    def _as_written(self, task: Task) -> Sequence[Message]:
        """A task gives text to a tool call that had none. Some templates tell the two apart, and others need text."""
        if isinstance(task.prompt, str) or not any("tool_calls" in message for message in task.messages):
            return task.messages
        messages = list(task.messages)
        for at, given in enumerate(task.prompt, start=len(messages) - len(task.prompt)):
            if "tool_calls" in given and given.get("content") is None and not messages[at]["content"]:
                messages[at] = {key: value for key, value in messages[at].items() if key != "content"}
                messages[at] |= {"content": None} if "content" in given else {}  # type: ignore[operator]
        return messages if self.trial(messages) else task.messages

    def render_messages(
        self, messages: Sequence[Message], images: Images, place: str, tools: Sequence[ToolSchema] = ()
    ) -> Prompt:
        with self._rendering(place, images):
            text = self._text(messages, tools)
            ids = self.encode(text, images)
        if self._adds_bos and ids[:1] != (self.tokenizer.bos_token_id,):
            return Prompt(self.tokenizer.bos_token + text, (self.tokenizer.bos_token_id, *ids), images)
        return Prompt(text, ids, images)

    def extend(
        self, turn: Turn, messages: Sequence[Message], images: Images, place: str, calls: Sequence[ToolCall] = ()
    ) -> Prompt:
        """The next prompt of a transcript. The reply keeps its sampled ids, and only what follows it is encoded.

        `calls` are those that the reply has made.
        """
        with self._rendering(place, images):
            if calls:
                text = self._text_after_calls(calls, messages)
            elif self.templated:
                _, found, text = self._text([*FIRST_TURN, *messages]).partition(ANSWERED)
                if not found:
                    raise ValueError("the chat template leaves the assistant's replies out. Set env.context: fresh.")
            else:
                text = f"\n\n{self._text(messages)}\n\n"
            ids = self.encode_after_text(text, images)
        before, reply = turn.prompt, self._reply_before(turn, ids)
        context = before.ids[-1:]  # without it, a SentencePiece decoder would drop a leading space
        spelled = self.replies.spell(context + reply)[len(self.replies.spell(context)) :]
        return Prompt(before.text + spelled + text, before.ids + reply + ids, before.images + images)

    def _text_after_calls(self, calls: Sequence[ToolCall], messages: Sequence[Message]) -> str:
        """From the end of the turn on. Llama 3's template takes one call a turn, so there one stands for all."""
        marked = replace(calls[-1], arguments={"text": ANSWERED})
        for shown in ([*(replace(call, arguments={}) for call in calls[:-1]), marked], [marked]):
            reply = {"role": "assistant", "content": "", "tool_calls": [call.in_a_message() for call in shown]}
            closing = self.trial([FIRST_TURN[0], reply], is_over=True).partition(ANSWERED)[2].rstrip()
            if closing:
                break
        following = self._text([FIRST_TURN[0], reply, *messages]).partition(ANSWERED)[2]
        ends = self.replies.turn_marks | {self.replies.spell([id_]) for id_ in self.stop_ids}
        closing = next((closing.removesuffix(end) for end in ends if closing.endswith(end)), closing)
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(closing, following, strict=False))
        return following[len(list(shared)) :]

    def _reply_before(self, turn: Turn, following: TokenIds) -> TokenIds:
        """The sampled ids, less any last tokens for which the template has its own end of a turn.

        gpt-oss, for one, stops with `<|return|>`, and its template shows a past turn with `<|end|>`.
        """
        closes_turn = following[:1] == turn.sampled_ids[-1:] or any(id_ in self._added for id_ in following[:2])
        reply = turn.spoken_ids if closes_turn else turn.sampled_ids
        for count in (3, 2, 1):
            if reply[-count:] == following[:count] and following[0] in self._added:
                return reply[:-count]
        return reply

    def defused(self, message: Message) -> Message:
        """For text from an environment or the model: a control token spelled in it stays text."""

        def defuse(text: str) -> str:
            text = text.encode(errors="replace").decode()
            return self._control.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

        content = message["content"]
        if isinstance(content, str):
            return {**message, "content": defuse(content)}
        return {**message, "content": [p | {"text": defuse(p["text"])} if "text" in p else p for p in content]}

    def length_if_over(self, task: Task, max_tokens: int | None) -> str | None:
        """The prompt's length, images included, if it is over the limit. No more is tokenized than it takes to tell."""
        with self._rendering(task.place, task.images):
            text = self._expanded(self._text(task.messages, task.tools), task.images)
        if max_tokens is None or (text.isascii() and len(text) + _TOKENS_BEYOND_BYTES <= max_tokens):
            return None
        characters = max(10_000, _CHARACTERS_PER_TOKEN * max_tokens)
        while characters < len(text) and not task.images:
            if len(self.encode(text[:characters], ())) > max_tokens + _TOKENS_BEYOND_BYTES:
                return f"{len(text):,} characters"
            characters *= 2
        tokens = len(self.render(task).ids)
        return f"{tokens} tokens" if tokens > max_tokens else None

    def save(self, folder: Path) -> None:
        for file in self._processor_files:
            shutil.copyfile(file, folder / file.name)
        if self._images:
            self._images.save(folder)
        else:
            self.tokenizer.save_pretrained(folder)

    @contextmanager
    def _rendering(self, place: str, images: Images) -> Iterator[None]:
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

    def _text(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> str:
        text = self.templated_text(messages, tools) if self.templated else self._plain_text(messages)
        text.encode()  # JSON can spell half a surrogate pair, which no tokenizer takes
        if not text.strip():
            raise ValueError("it renders as nothing. Check data.chat_template.")
        return text

    def templated_messages(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        def content(message: Message) -> Any:
            if not self._takes_parts:
                return text_of(message)
            given = message["content"]
            return [{"type": "text", "text": given}] if isinstance(given, str) else given

        return [{**one} if one.get("content") is None else {**one, "content": content(one)} for one in messages]

    def templated_text(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), is_over: bool = False
    ) -> str:
        begun = messages[-1]["role"] == "assistant"  # the row starts the reply, and the model carries it on
        arguments: dict[str, Any] = self._template_args | ({"tools": list(tools)} if tools else {})
        text = self.tokenizer.apply_chat_template(
            self.templated_messages(messages),
            tokenize=False,
            add_generation_prompt=not begun,
            continue_final_message=begun and not is_over,
            **arguments,
        )
        return cast(str, text)

    def _plain_text(self, messages: Sequence[Message]) -> str:
        if [message["role"] for message in messages] not in (["user"], ["system", "user"]):
            raise ValueError("it is a conversation, and no chat template is in use. Give one in data.chat_template.")
        text = "\n\n".join(map(text_of, messages))
        return text.replace("<image>", self._images.placeholder) if self._images else text

    def _expanded(self, text: str, images: Images) -> str:
        return self._images.expand(text, images) if self._images else text

    def encode(self, text: str, images: Images = ()) -> TokenIds:
        ids = tuple(self.tokenizer.encode(self._expanded(text, images), add_special_tokens=False, verbose=False))
        unknown = [id_ for id_ in ids if id_ >= self._vocabulary and id_ not in self.image_ids]
        if unknown:
            token = self.replies.spell(unknown[:1])
            raise ValueError(f"the model has no embedding for its token {token}. Use the tokenizer that it came with.")
        return ids

    def encode_after_text(self, text: str, images: Images = ()) -> TokenIds:
        """As in the middle of a text. At the start of one, a SentencePiece tokenizer would put a space in front."""
        start, ids = self.encode(ANSWERED, ()), self.encode(ANSWERED + text, images)
        return ids[len(start) :] if ids[: len(start)] == start else self.encode(text, images)
