"""How chat templates write a tool call, as fields of the response templates that transformers parses with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_NAME = r"(?P<name>[\w.-]+)"
_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_WHOLE_CALL = {"type": "function", "function": "{content}"}


@dataclass(frozen=True)
class ToolFormat:
    start: str  # a regular expression for where a call begins, however it goes on
    field: Mapping[str, Any]
    argument_tags: tuple[tuple[str, str], ...] = ()  # an argument that is not closed would silently be left out


def _json(start: str, opening: str, closing: str, transform: Mapping[str, Any] = _NAMED_CALL) -> ToolFormat:
    field = {"open_pattern": opening, "close_pattern": closing, "content": "json", "transform": transform}
    return ToolFormat(start, field)


def _tags(opening: str, closing: str, tags: tuple[str, str], argument: str) -> ToolFormat:
    """Values are text, which transformers casts to the types of the tool's schema."""
    field = {"open_pattern": opening, "close_pattern": closing, "content": "xml-inline", "transform": _NAMED_CALL}
    return ToolFormat("<tool_call>", field | {"content_args": {"tag_pattern": argument}}, (tags,))


_GEMMA = _json(r"<\|tool_call>", rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>")

FORMATS = {
    "Qwen3": _json("<tool_call>", "<tool_call>", "</tool_call>", _WHOLE_CALL),
    "Qwen3.5": _tags(
        rf"<tool_call>\s*<function={_NAME}>",
        r"</function>\s*</tool_call>",
        ("<parameter=", "</parameter>"),
        r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    "GLM": _tags(
        rf"<tool_call>{_NAME}(?=\s*<(?:arg_key|/tool_call)>)",
        "</tool_call>",
        ("<arg_key>", "</arg_value>"),
        r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    "Llama 3": _json(
        r'(?:<\|python_tag\|>)?\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"parameters"',
        rf'(?:<\|python_tag\|>)?\{{\s*(?:"type":\s*"function",\s*)?"name":\s*"{_NAME}",\s*"parameters":',
        r'\}[\s;]*(?:\Z|(?=\{\s*"(?:name|type)"))',
    ),
    "Mistral": _json(r"\[TOOL_CALLS\]", rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", r"\Z|(?=\[TOOL_CALLS\])"),
    "Mistral 7B": _json(r"\[TOOL_CALLS\]", r"\[TOOL_CALLS\]", r"\Z", _WHOLE_CALL),
    "gpt-oss": _json(
        r"(?:<\|channel\|>commentary)? ?to=functions\.",
        rf"to=functions\.{_NAME}(?:<\|channel\|>commentary)?\s*(?:<\|constrain\|>)?\w*<\|message\|>",
        r"<\|call\|>|<\|end\|>|\Z",
    ),
    "LFM2": ToolFormat(
        r"<\|tool_call_start\|>",
        {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list"},
    ),
    "Gemma 4": ToolFormat(
        _GEMMA.start, {**_GEMMA.field, "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}}
    ),
}
