"""Finds what a chat template would do to a run's prompts that its user is unlikely to expect."""

import re
from collections.abc import Iterator

from steadyrl.core.episodes import Message, Task, text_of
from steadyrl.core.errors import InputError, did_you_mean
from steadyrl.core.findings import Finding
from steadyrl.core.recipe import Recipe
from steadyrl.model.chat import ANSWERED, ASKED, FIRST_TURN, Chat

_COMMON_TURN_STARTS = ("<|im_start|>", "[INST]", "<|start_header_id|>", "<start_of_turn>", "<|user|>")


def doubts_about_template(chat: Chat, recipe: Recipe, keeps_transcripts: bool) -> Iterator[Finding]:
    first_prompt = chat.trial(FIRST_TURN[:1])
    if first_prompt and ASKED not in first_prompt:
        raise InputError("The chat template leaves the user's message out of the prompt. Check data.chat_template.")
    source = str(chat.tokenizer.chat_template) if chat.templated else ""
    for name in recipe.data.chat_template_args:
        if not re.search(rf"\b{re.escape(name)}\b", source):
            variables = sorted(set(re.findall(r"\b([a-z_]+) is (?:not )?(?:un)?defined", source)))
            message = f"data.chat_template_args has {name}, which the chat template never reads, so it has no effect."
            yield Finding("template-argument-unused", "warning", message, did_you_mean(name, variables) or "Remove it.")
    opened = re.search(r"<(\w+)>\s*$", first_prompt)
    has_own_rewards = any(":" in reward.function or reward.function == "regex" for reward in recipe.rewards)
    if opened and has_own_rewards and (opened[1] == "think" or f"</{opened[1]}>" in source):
        message = f"The chat template opens <{opened[1]}> itself, so completions start inside it, without that tag."
        yield Finding("template-opens-tag", "note", message, "Your rewards should not require it.")
    if keeps_transcripts and chat.templated and not _only_appends(chat):
        message = "The chat template shows earlier turns otherwise than they were sampled. Training keeps them whole."
        yield Finding("template-rewrites-history", "warning", message, "Deploy likewise, or use env.context: fresh.")


def _only_appends(chat: Chat) -> bool:
    """Whether three turns, each added to the end of the last prompt, come out as the template shows them all."""
    asked, _ = FIRST_TURN
    separator = chat.trial([*FIRST_TURN, asked]).partition(ANSWERED)[2]
    first_prompt = chat.trial([asked])
    thinking = "hm</think>" if first_prompt.rstrip().endswith("<think>") else "<think>hm</think>"
    replies = ["ok"] if first_prompt.rstrip().endswith("</think>") else ["ok", f"{thinking}ok"]
    system: list[Message] = [{"role": "system", "content": "Be brief."}]
    for start in ([asked], [*system, asked]):
        for reply in replies:
            turn: list[Message] = [{"role": "assistant", "content": reply}, asked]
            whole = chat.trial(start + 2 * turn)
            if whole and whole != chat.trial(start) + 2 * (reply + separator):
                return False
    return bool(separator)


class RowChecker:
    """Looks for a template's own tokens in the rows, where the model would take them for the start or end of a turn."""

    def __init__(self, chat: Chat) -> None:
        marks = [mark for mark in chat.replies.turn_marks if mark != chat.tokenizer.unk_token]
        self._marks = re.compile("|".join(map(re.escape, marks)) or "(?!)")
        self._reply_start = chat.trial(FIRST_TURN[:1]).partition(ASKED)[2].strip()
        self._templated = chat.templated

    def doubt(self, task: Task) -> Finding | None:
        if not self._templated:
            return None
        text = next((text_of(one) for one in reversed(task.messages) if one["role"] == "user"), "").strip()
        ends_like_a_prompt = len(self._reply_start) > 3 and text.endswith(self._reply_start)
        if ends_like_a_prompt or text.removeprefix("<s>").lstrip().startswith(_COMMON_TURN_STARTS):
            message = f"{task.place}: the prompt has a chat template's markup already, and would be templated twice."
            return Finding("already-templated", "warning", message, "Set data.chat: false, or give plain messages.")
        mark = next(filter(None, (self._marks.search(text_of(message)) for message in task.messages)), None)
        if mark:
            message = (
                f"{task.place}: the prompt holds {mark[0]}, which the model reads as a control token, not as text."
            )
            return Finding("control-token", "warning", message, "Remove it, unless you mean that.")
        return None
