"""Turns sampled ids into what rewards and environments read: the reply's text, and its parts."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from steadyrl.core.episodes import Message, Turn

# Response templates for formats that keep thinking in a channel, in case the tokenizer brings none.
_CHANNEL_FORMATS = {
    ("<|channel|>", "<|message|>"): {  # gpt-oss
        "start_anchor": "<|start|>assistant",
        "fields": {
            "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
            "content": {"open": "<|channel|>final<|message|>", "close": ["<|return|>", "<|end|>"]},
        },
    },
    ("<|channel>", "<channel|>"): {  # Gemma 4
        "start_anchor": ["<|turn>model\n", "<tool_response|>"],
        "fields": {"reasoning_content": {"open": "<|channel>thought\n", "close": "<channel|>"}, "content": {}},
    },
}
_TAG = re.compile(r"</?\w+>|\[/?THINK\]")


@dataclass(frozen=True)
class ParsedReply:
    text: str
    message: Message | None


class ReplyReader:
    """Special tokens stay in the text, as `<think>` must, except for those that only mark the ends of a turn."""

    def __init__(self, tokenizer: Any, template_text: str, end_ids: Collection[int], stop_ids: Collection[int]) -> None:
        """`template_text` is what stands between the turns of a chat. `end_ids` are the model's own stop tokens."""
        self._tokenizer = tokenizer
        added = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items()}
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        paired = {text for text in special if _TAG.fullmatch(text) and _partner(text) in added}
        named = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token}
        marks = {text for text in special if text in named or added[text] in end_ids}
        self.turn_marks = marks | {text for text in special - paired if text in template_text}
        self._hidden_ids = {added[text] for text in self.turn_marks}
        # A closing tag that the recipe uses as a stop token is still a part of the answer.
        closing = (
            id_
            for id_ in set(stop_ids) - set(end_ids)
            if re.match(r"[<\[]\|?(/|end_of_(?!turn|text))", self.spell([id_]))
        )
        self._spoken_stop_ids = set(closing) - self._hidden_ids
        known = (schema for tokens, schema in _CHANNEL_FORMATS.items() if added.keys() >= set(tokens))
        self._schema = (getattr(tokenizer, "response_template", None) or next(known, None)) if template_text else None

    def spell(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def read(self, turn: Turn, stop_strings: Sequence[str] = ()) -> ParsedReply:
        ids = turn.sampled_ids if turn.sampled_ids[-1] in self._spoken_stop_ids else turn.spoken_ids
        text = up_to_stop_string(self.spell([id_ for id_ in ids if id_ not in self._hidden_ids]), stop_strings)
        message = self._parse(turn, stop_strings) if self._schema else None
        # Thinking in tags stays in the text, where rewards look for it. A channel's has no form that they know.
        has_channel = (
            message and "think>" not in str(self._schema) and message.keys() & {"thinking", "reasoning_content"}
        )
        is_in_channel = message and message["content"] and "<|channel|>" in str(self._schema)
        return ParsedReply(message["content"] if message and (has_channel or is_in_channel) else text, message)

    def _parse(self, turn: Turn, stop_strings: Sequence[str]) -> Message | None:
        """None for a reply that does not follow the format."""
        with suppress(ValueError, TypeError, KeyError):
            parsed = self._tokenizer.parse_response(list(turn.sampled_ids), self._schema, prefix=list(turn.prompt.ids))
            is_unspoken = turn.stop_reason == "stop" and turn.sampled_ids[-1] not in self._spoken_stop_ids
            end = self.spell(turn.sampled_ids[-1:]) if is_unspoken else ""
            parts = {key: value.removesuffix(end) if isinstance(value, str) else value for key, value in parsed.items()}
            return {
                "role": "assistant",
                **parts,
                "content": up_to_stop_string(parts.get("content") or "", stop_strings),
            }
        return None


def _partner(tag: str) -> str:
    return tag.replace("/", "") if "/" in tag else f"{tag[0]}/{tag[1:]}"


def up_to_stop_string(text: str, stop_strings: Sequence[str]) -> str:
    """The token that completes a stop string may go on past it."""
    return text[: min((text.index(stop) + len(stop) for stop in stop_strings if stop in text), default=None)]
