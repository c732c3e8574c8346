"""The wire format of /v1/chat/completions: requests in, replies and their streamed chunks out."""

import json
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from steadyrl.core.episodes import Images, Message, ToolCall, ToolReply, ToolSchema, Turn
from steadyrl.core.images import ImageRef
from steadyrl.core.text import excerpt
from steadyrl.tasks.images import MAX_IMAGES_PER_ROW, to_image_ref

MODEL_NAME = "policy"
MAX_MESSAGES, MAX_TOOLS, MAX_STOP_STRINGS = 20_000, 1_000, 16
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# Settings that would change what is sampled, each with the values that ask for nothing.
_OVERRULED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("temperature", "top_p", "top_k", "min_p", "max_tokens", "max_completion_tokens", "seed"), ()),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "logprobs"), (0,)),
    **dict.fromkeys(("logit_bias", "chat_template_kwargs"), ({},)),
    "repetition_penalty": (1,),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
}


class EndpointError(Exception):
    def __init__(self, message: str, status: int = 400, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def body(self) -> dict[str, Any]:
        return {"error": {"message": str(self), "type": "invalid_request_error", "param": None, "code": self.code}}


@dataclass(frozen=True)
class ChatRequest:
    messages: tuple[Message, ...]
    images: Images
    tools: tuple[ToolSchema, ...]
    may_call: bool
    stop_strings: tuple[str, ...]
    overruled: Mapping[str, Any]
    streams: bool
    streams_usage: bool


def read_request(body: bytes) -> ChatRequest:
    try:
        return _request(json.loads(body))
    except RecursionError:
        raise EndpointError("The request is nested too deeply.") from None
    except ValueError as error:
        raise EndpointError(f"The request cannot be used: {error}.") from None
    except (TypeError, KeyError, AttributeError) as error:
        raise EndpointError(f"The request is not in the format of chat completions ({excerpt(error)}).") from None


def _request(fields: Mapping[str, Any]) -> ChatRequest:
    given, tools, stop = fields["messages"], fields.get("tools") or [], fields.get("stop") or []
    stop = [stop] if isinstance(stop, str) else stop
    limits = (("messages", given, MAX_MESSAGES), ("tools", tools, MAX_TOOLS), ("stop", stop, MAX_STOP_STRINGS))
    for name, items, most in limits:
        if not isinstance(items, list) or len(items) > most:
            raise ValueError(f"{name} should be a list of at most {most:,}")
    if not given or not all(isinstance(text, str) and text for text in stop):
        raise ValueError("messages and each stop string must not be empty")
    if fields.get("n") not in (None, 1) or fields.get("functions"):
        raise ValueError("`n` above 1 and `functions` are not served. Make one call for each reply, with `tools`")
    if not all(tool["type"] == "function" and isinstance(tool["function"]["name"], str) for tool in tools):
        raise ValueError("only tools of the type function are served")
    images: list[ImageRef] = []
    names: dict[str, str] = {}
    messages = tuple(_message(message, images, names) for message in given)
    return ChatRequest(
        messages=messages,
        images=tuple(images),
        tools=tuple(tools),
        may_call=fields.get("tool_choice") != "none",
        stop_strings=tuple(stop),
        overruled={key: fields[key] for key, idle in _OVERRULED.items() if fields.get(key) not in (None, *idle)},
        streams=bool(fields.get("stream")),
        streams_usage=bool((fields.get("stream_options") or {}).get("include_usage")),
    )


def _message(given: Mapping[str, Any], images: list[ImageRef], names: dict[str, str]) -> Message:
    """As a chat template takes it. Adds to the `images` so far, and to the `names` of the calls by their ids."""
    if given["role"] not in _ROLES:
        raise ValueError(f"a message has the role {excerpt(given['role'])}")
    message = {"role": _ROLES[given["role"]], "content": _content(given.get("content") or "", images)}
    reasoning = given.get("reasoning_content") or given.get("reasoning")
    if isinstance(reasoning, str):
        message |= {"reasoning_content": reasoning, "thinking": reasoning}  # templates read one or the other
    calls = [_call(call) for call in given.get("tool_calls") or ()]
    if calls:
        message["tool_calls"] = [call.in_a_message() for call in calls]
        names |= {call.id: call.name for call in calls}
    if message["role"] == "tool":
        id_ = str(given.get("tool_call_id"))
        message |= {"tool_call_id": id_, "name": names.get(id_) or str(given.get("name", ""))}
    return message


def _call(given: Mapping[str, Any]) -> ToolCall:
    arguments = given["function"].get("arguments") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return ToolCall(str(given.get("id")), str(given["function"]["name"]), dict(arguments))


def _content(given: Any, images: list[ImageRef]) -> Any:
    if isinstance(given, str):
        return given
    parts = []
    for part in given:
        if part["type"] == "text" and isinstance(part["text"], str):
            parts.append({"type": "text", "text": part["text"]})
            continue
        if part["type"] != "image_url":
            raise ValueError(f"a message has a part of the type {excerpt(part['type'])}. Send text and image_url")
        url = part["image_url"] if isinstance(part["image_url"], str) else part["image_url"]["url"]
        if not url.startswith("data:"):
            raise ValueError("an image_url should be a data: URL, since nothing is downloaded or read from disk")
        if len(images) == MAX_IMAGES_PER_ROW:
            raise ValueError(f"it has over {MAX_IMAGES_PER_ROW} images")
        images.append(to_image_ref(url))
        parts.append({"type": "image"})
    return parts if {"type": "image"} in parts else "\n".join(part["text"] for part in parts)


@dataclass(frozen=True)
class ChatReply:
    id: str
    turn: Turn
    reply: ToolReply

    def body(self) -> dict[str, Any]:
        choice = {"index": 0, "message": self._message(), "logprobs": None, "finish_reason": self._finish_reason()}
        return self._head("chat.completion") | {"choices": [choice], "usage": self._usage()}

    def chunks(self, with_usage: bool) -> Iterator[dict[str, Any]]:
        head, delta = self._head("chat.completion.chunk"), self._message()
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
        yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": self._finish_reason()}]}
        if with_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _head(self, kind: str) -> dict[str, Any]:
        return {"id": self.id, "object": kind, "created": int(time.time()), "model": MODEL_NAME}

    def _message(self) -> dict[str, Any]:
        message = dict(self.reply.message())
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return message | {"content": None} if self.reply.calls and not self.reply.content else message

    def _finish_reason(self) -> str:
        return "tool_calls" if self.reply.calls else "length" if self.turn.stop_reason == "length" else "stop"

    def _usage(self) -> dict[str, int]:
        read, sampled = len(self.turn.prompt.ids), len(self.turn.sampled_ids)
        return {"prompt_tokens": read, "completion_tokens": sampled, "total_tokens": read + sampled}
