"""Turns a demonstration's reply into the ids that the model would have to sample for it, up to its stop token."""

import re
from itertools import takewhile

from steadyrl.core.episodes import Message, TokenIds, text_of
from steadyrl.core.errors import first_line
from steadyrl.core.text import excerpt
from steadyrl.model.chat import ANSWERED, FIRST_TURN, Chat

_OPENING, _CLOSING = "<think>", "</think>"


class ReplyWriter:
    """A reply is rendered after one short question, since templates strip the thinking from all but the last turn."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self._prompt = chat, chat.trial(FIRST_TURN[:1])
        before, _, self._turn_end = chat.trial(FIRST_TURN, is_over=True).partition(ANSWERED)
        # A prompt may go on past the place where the template starts a finished reply, as by opening <think>.
        self._header = re.sub(r"<[^<>]*$", "", _shared_start(self._prompt, before))
        self._stops = [chat.replies.spell([id_]) for id_ in chat.stop_ids]

    def ids(self, reply: Message, is_begun: bool = False) -> TokenIds:
        """If it `is_begun`, the prompt holds the start of this reply. A ValueError says why there are no such ids."""
        chat, content = self._chat, text_of(reply)
        for stop in set(self._stops) & chat.replies.turn_marks:  # rows made for other trainers often end with one
            content = content.rstrip().removesuffix(stop) if content.rstrip().endswith(stop) else content
        if is_begun and "tool_calls" in reply:
            raise ValueError("the prompt begins a reply that goes on with a tool call. Put all of it in the completion")
        is_verbatim = is_begun or not chat.templated
        text = content + self._turn_end if is_verbatim else self._rendered({**reply, "content": content})
        text.encode()  # JSON can spell half a surrogate pair, which no tokenizer takes
        ids = self._up_to_stop(text, content, reply)
        written = _squeezed(chat.replies.spell(ids))
        parts = [reply.get("reasoning_content", ""), *re.split(f"{_OPENING}|{_CLOSING}", content)]
        parts += [call["function"]["name"] for call in reply.get("tool_calls", ())]
        lost = next((part for part in parts if _squeezed(self._respelled(part)) not in written), None)
        if lost is None and chat.image_ids.isdisjoint(ids):
            return ids
        early_stop = next((stop for stop in self._stops if stop in content), None)
        if early_stop or lost is None:
            raise ValueError(f"a reply holds {early_stop or 'an image token'}, which the model cannot write there")
        raise ValueError(
            f"the chat template leaves {excerpt(lost)} out of a reply. Write it in the message's content, as the model "
            "should, or give another data.chat_template"
        )

    def _rendered(self, reply: Message) -> str:
        try:
            whole = self._chat.templated_text([FIRST_TURN[0], reply], is_over=True)
        except Exception as error:  # a chat template raises what it likes
            raise ValueError(f"the chat template refuses a reply: {first_line(error)}") from None
        is_continued = whole.startswith(self._prompt)
        text = whole[len(self._prompt if is_continued else _shared_start(self._header, whole)) :]
        thinking, closing, answer = text_of(reply).rpartition(_CLOSING)
        thinking = thinking.lstrip().removeprefix(_OPENING) or reply.get("reasoning_content", "")
        if thinking.strip() and self._prompt.rstrip().endswith(_CLOSING):
            raise ValueError("a reply thinks, and the prompt turns thinking off. Check data.chat_template_args")
        if closing and text.count(_CLOSING) > text_of(reply).count(_CLOSING):  # the template wants the two apart
            return self._rendered({**reply, "content": answer.lstrip(), "reasoning_content": thinking.strip()})
        if not self._prompt.rstrip().endswith(_OPENING):
            return f"{_OPENING}{thinking}{_CLOSING}{text}" if closing and _CLOSING not in text else text
        if text.lstrip().startswith(_OPENING):
            text = text.lstrip().removeprefix(_OPENING).lstrip()
        return text if _CLOSING in text else f"{thinking.lstrip()}{_CLOSING}{text}"

    def _up_to_stop(self, text: str, content: str, reply: Message) -> TokenIds:
        ids = self._encode(text)
        end = next((at for at, id_ in enumerate(ids) if id_ in self._chat.stop_ids), None)
        if end is not None:
            return ids[: end + 1]
        if not self._turn_end.strip() and not content.endswith(self._turn_end):
            ids = self._encode(text.removesuffix(self._turn_end))
        return (*ids, self._stop_id(reply))

    def _stop_id(self, reply: Message) -> int:
        """For a template that ends no turn. GLM stops with the token that starts the next one."""
        chat = self._chat
        result = {"role": "tool" if "tool_calls" in reply else "user", "content": "?"}
        following = chat.trial([*FIRST_TURN, result]).partition(ANSWERED)[2].strip()
        candidates = (*self._encode(following)[:1], chat.tokenizer.eos_token_id, *sorted(chat.stop_ids))
        stop_id = next((id_ for id_ in candidates if id_ in chat.stop_ids), None)
        if stop_id is None:
            raise ValueError("the model has no token that ends a reply. Name one in sampling.stop_tokens")
        return int(stop_id)

    def _encode(self, text: str) -> TokenIds:
        """As the template's whole text has it, unless a token there would span the end of the prompt."""
        prompt_ids, ids = self._chat.encode(self._prompt), self._chat.encode(self._prompt + text)
        if prompt_ids and ids[: len(prompt_ids)] == prompt_ids:
            return ids[len(prompt_ids) :]
        return self._chat.encode_after_text(text)

    def _respelled(self, text: str) -> str:
        """A tokenizer may normalise text, or lack some of its characters."""
        return self._chat.replies.spell(self._chat.encode(text))


def _shared_start(first: str, second: str) -> str:
    return "".join(one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _squeezed(text: str) -> str:
    return "".join(text.split())
