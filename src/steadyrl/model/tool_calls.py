"""Reads a reply in the model's own tool format, which is found by seeing what its chat template makes of a call."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from steadyrl.core.episodes import Message, ToolCall, ToolReply, ToolSchema, Turn
from steadyrl.core.errors import InputError
from steadyrl.core.seeds import derive_seed
from steadyrl.model.chat import ANSWERED, ASKED, FIRST_TURN, Chat
from steadyrl.model.replies import up_to_stop_string
from steadyrl.model.tool_formats import FORMATS, ToolFormat
from steadyrl.tasks.agents.calls import looks_like_a_call, without_code

_THINKING = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel|>analysis<|message|>", "<|end|>"),  # gpt-oss
    ("<|channel>thought", "<channel|>"),  # Gemma 4
)
_CHANNEL_MARKS = re.compile(r"<\|start\|>assistant|<\|channel\|>(final|commentary)<\|message\|>|<\|end\|>")
_TRIAL_CALL = ToolCall("a1b2c3d4e", "trial_7q0", {"count": 2, "word": ANSWERED})
_TRIAL_PROPERTIES = {"count": {"type": "integer", "description": "n"}, "word": {"type": "string", "description": "w"}}
_TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": _TRIAL_CALL.name,
        "description": "Tries.",
        "parameters": {"type": "object", "properties": _TRIAL_PROPERTIES, "required": ["count"]},
    },
}


class ToolCallReader:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        call: Message = {"role": "assistant", "content": "", "tool_calls": [_TRIAL_CALL.in_a_message()]}
        self._shows_tools = _TRIAL_CALL.name in chat.trial(FIRST_TURN[:1], [_TRIAL_TOOL])
        written = chat.trial([FIRST_TURN[0], call], is_over=True).partition(ASKED)[2]
        self._format = next((one for one in self._formats() if self._reads_back(one, written)), None)

    def require_tools(self) -> None:
        if not self._shows_tools:
            raise InputError(
                "The model's chat template does not show tools. Give one that does in data.chat_template, "
                "or describe the tools in the prompt, as env.tool_format: text does."
            )
        if self._format is None:
            raise InputError(
                f"The model's chat template writes tool calls in none of these formats: {', '.join(FORMATS)}. "
                "Give its tokenizer a response_template with a tool_calls field, or set env.tool_format: text."
            )

    def read(self, turn: Turn, tools: Sequence[ToolSchema], stop_strings: Sequence[str] = ()) -> ToolReply:
        text = self._chat.replies.read(turn, stop_strings).text
        reasoning, said = _split_thinking(turn.prompt.text[-40:], self._chat.replies.spell(turn.spoken_ids))
        start = self._first_call(said) if tools else None
        if start is None:
            content = self._cleaned(said, stop_strings) if reasoning is not None else text
            names = [tool["function"]["name"] for tool in tools]
            is_malformed = bool(tools) and looks_like_a_call(said, names) and not self._quotes_a_call(said)
            return ToolReply(text, content, reasoning, is_malformed=is_malformed)
        assert self._format is not None
        found = None if turn.stop_reason == "length" else self._parse(self._format, said[start:], tools)
        if not found:
            return ToolReply(text, self._cleaned(said, stop_strings), reasoning, is_malformed=True)
        # Mistral's templates want nine letters or digits, and others show the id to the model, so it must repeat.
        ids = (f"{derive_seed(len(turn.prompt.ids), number, str(call)):09x}"[-9:] for number, call in enumerate(found))
        calls = tuple(ToolCall(id_, *call) for id_, call in zip(ids, found, strict=True))
        return ToolReply(text, self._cleaned(said[:start], ()), reasoning, calls)

    def _formats(self) -> Iterator[ToolFormat]:
        yield from FORMATS.values()
        own = (getattr(self._chat.tokenizer, "response_template", None) or {}).get("fields", {}).get("tool_calls", {})
        openings = [own["open"]] if isinstance(own.get("open"), str) else own.get("open", ())
        start = own.get("open_pattern") or "|".join(map(re.escape, openings))
        if start:
            yield ToolFormat(start, own)

    def _reads_back(self, candidate: ToolFormat, written: str) -> bool:
        with suppress(re.error):
            start = re.search(candidate.start, written)
            text = written[start.start() :].rstrip() if start else ""
            ends = self._chat.replies.turn_marks | {self._chat.replies.spell([id_]) for id_ in self._chat.stop_ids}
            text = next((text.removesuffix(end) for end in ends if text.endswith(end)), text)
            return self._parse(candidate, text, [_TRIAL_TOOL]) == [(_TRIAL_CALL.name, _TRIAL_CALL.arguments)]
        return False

    def _first_call(self, said: str) -> int | None:
        """Where the calls begin. One in backticks, or in the middle of a sentence, is only being talked about."""
        if self._format is None:
            return None
        closing = self._format.field.get("close_pattern") or re.escape(str(self._format.field.get("close")))
        unquoted = without_code(said)
        for start in re.finditer(self._format.start, unquoted):
            words_before = _CHANNEL_MARKS.sub("", unquoted[: start.start()].rpartition("\n")[2]).strip()
            words_after = re.split(closing, said[start.start() :])[1:][-1:]
            if not (words_before and "".join(words_after).strip()):
                return start.start()
        return None

    def _quotes_a_call(self, said: str) -> bool:
        return self._format is not None and re.search(self._format.start, said) is not None

    def _parse(self, kind: ToolFormat, text: str, tools: Sequence[ToolSchema]) -> list[tuple[str, Any]] | None:
        """The name and the arguments of each call. None unless every call that begins can be read."""
        template = {"start_anchor": "\0", "fields": {"tool_calls": {**kind.field, "repeats": True}}}
        schemas: list[Any] = list(tools)
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            parsed = self._chat.tokenizer.parse_response(text, template, prefix="", tools=schemas)["tool_calls"]
            functions = [one for block in parsed for one in _functions(block)]
            calls = [(one["name"], one.get("arguments", {})) for one in functions]
            is_typed = all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in calls)
            # A mark within an argument's value begins nothing.
            values = repr(calls)
            is_whole = len(re.findall(kind.start, text)) - len(re.findall(kind.start, values)) <= len(parsed)
            if kind.argument_start:
                is_whole &= text.count(kind.argument_start) == sum(len(arguments) for _, arguments in calls)
            return calls if is_typed and is_whole else None
        return None

    def _cleaned(self, said: str, stop_strings: Sequence[str]) -> str:
        said = _CHANNEL_MARKS.sub("", said)
        for mark in self._chat.replies.turn_marks:
            said = said.replace(mark, "")
        return up_to_stop_string(said, stop_strings).strip()


def _functions(block: Any) -> list[Any]:
    """Some formats have a list of calls in one block."""
    inner = block.get("function", block) if isinstance(block, dict) else block
    return inner if isinstance(inner, list) else [inner]


def _split_thinking(prompt_end: str, text: str) -> tuple[str | None, str]:
    """The thinking that a reply starts with, and the rest. Thinking that never ends leaves no rest."""
    for opening, closing in _THINKING:
        whole = opening + text if prompt_end.rstrip().endswith(opening) else text
        before, found, inside = whole.partition(opening)
        if found and "<tool_call>" not in before:
            thinking, _, after = inside.partition(closing)
            return thinking.strip(), before + after
    return None, text
