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
from steadyrl.tasks.agents.calls import MAX_CALLS, looks_like_a_call

_THINKING = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel|>analysis<|message|>", "<|end|>"),  # gpt-oss
    ("<|channel>thought", "<channel|>"),  # Gemma 4
)
_CHANNEL_MARKS = re.compile(r"<\|start\|>assistant|<\|channel\|>(final|commentary)<\|message\|>|<\|end\|>")
_QUOTING = re.compile(r"```.*?```(?=\s*\S)|(?<!`)`[^`\n]+`|<think>.*?(?:</think>|\Z)", re.DOTALL)
_CALL_KEYS = {"name", "arguments", "id", "type"}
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
        spans, quotes = self._find_calls(said) if tools else ([], False)
        if not spans:
            content = self._cleaned(said, stop_strings) if reasoning is not None else text
            names = [tool["function"]["name"] for tool in tools]
            is_malformed = bool(tools) and not quotes and looks_like_a_call(said, names)
            return ToolReply(text, content, reasoning, is_malformed=is_malformed, quotes_a_call=quotes)
        assert self._format is not None
        is_cut = turn.stop_reason == "length" or len(spans) > MAX_CALLS
        parsed = [None] if is_cut else [self._parse(self._format, said[span], tools) for span in spans]
        if not all(parsed):
            return ToolReply(text, self._cleaned(said, stop_strings), reasoning, is_malformed=True)
        found = [call for calls in parsed for call in calls or ()]
        # Mistral's templates want nine letters or digits, and others show the id to the model, so it must repeat.
        ids = (f"{derive_seed(len(turn.prompt.ids), number, str(call)):09x}"[-9:] for number, call in enumerate(found))
        calls = tuple(ToolCall(id_, *call) for id_, call in zip(ids, found, strict=True))
        content = self._cleaned(said[: spans[0].start], ()).removesuffix("```").strip()
        return ToolReply(text, content, reasoning, calls, quotes_a_call=quotes)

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

    def _find_calls(self, said: str) -> tuple[list[slice], bool]:
        """Where the calls are, and whether there are others: in backticks, in thinking or within a sentence."""
        if self._format is None:
            return [], False
        opening = re.compile(self._format.start)
        closing = re.compile(self._format.field.get("close_pattern") or re.escape(str(self._format.field.get("close"))))
        spans: list[slice] = []
        quotes, at = False, 0
        while len(spans) <= MAX_CALLS and (start := opening.search(said, at)):
            quoted = next((one for one in _QUOTING.finditer(said, at) if one.end() > start.start()), None)
            if quoted and quoted.start() < start.start() and quoted[0] != said.strip():
                quotes, at = True, quoted.end()
                continue
            end = closing.search(said, start.end())
            before = _CHANNEL_MARKS.sub("", said[at : start.start()].rpartition("\n")[2])
            at = end.end() if end else len(said)
            after = opening.split(said[at:].partition("\n")[0], maxsplit=1)[0]
            if re.search(r"\w", before) and re.search(r"\w", after):
                quotes = True
            else:
                spans.append(slice(start.start(), at))
        return spans, quotes

    def _parse(self, kind: ToolFormat, text: str, tools: Sequence[ToolSchema]) -> list[tuple[str, Any]] | None:
        """The name and the arguments of each call in one block. None unless all of it can be read."""
        if any(text.count(opening) != text.count(closing) for opening, closing in kind.argument_tags):
            return None
        template = {"start_anchor": "\0", "fields": {"tool_calls": {**kind.field, "repeats": True}}}
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            schemas = list(map(_with_types_in_place, tools))
            (block,) = self._chat.tokenizer.parse_response(text, template, prefix="", tools=schemas)["tool_calls"]
            functions = _functions(block)
            calls = [(one["name"], one.get("arguments", {})) for one in functions if one.keys() <= _CALL_KEYS]
            is_typed = all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in calls)
            is_whole = len(calls) == len(functions) and (not kind.argument_tags or text.count("<function=") <= 1)
            for opening, _ in kind.argument_tags:
                is_whole &= text.count(opening) == sum(len(arguments) for _, arguments in calls)
            return calls if is_typed and is_whole else None
        return None

    def _cleaned(self, said: str, stop_strings: Sequence[str]) -> str:
        said = _CHANNEL_MARKS.sub("", said)
        for mark in self._chat.replies.turn_marks:
            said = said.replace(mark, "")
        return up_to_stop_string(said, stop_strings).strip()


def _with_types_in_place(tool: ToolSchema) -> Any:
    """transformers casts an argument by its type, and does not follow the `$ref` that pydantic puts in its place."""
    parameters = tool["function"].get("parameters") or {}

    def typed(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        known = parameters.get("$defs") or parameters.get("definitions") or {}
        choices = {key: list(map(typed, schema[key])) for key in ("anyOf", "oneOf") if key in schema}
        return known.get(str(schema.get("$ref")).rpartition("/")[2], schema | choices)

    properties = {name: typed(schema) for name, schema in (parameters.get("properties") or {}).items()}
    return {"name": tool["function"]["name"], "parameters": {"properties": properties}}


def _functions(block: Any) -> list[Any]:
    """Some formats have a list of calls in one block."""
    inner = block.get("function", block) if isinstance(block, dict) else block
    return inner if isinstance(inner, list) else [inner]


def _split_thinking(prompt_end: str, text: str) -> tuple[str | None, str]:
    """The thinking that a reply starts with, and the rest. Thinking that never ends leaves no rest."""
    for opening, closing in _THINKING:
        whole = opening + text if prompt_end.rstrip().endswith(opening) else text
        if whole.lstrip().startswith(opening):
            thinking, _, after = whole.partition(opening)[2].partition(closing)
            return thinking.strip(), after
    return None, text
