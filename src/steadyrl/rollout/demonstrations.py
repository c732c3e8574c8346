"""Plays a demonstration back as the turns of an episode, through the code that makes a rollout's prompts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from steadyrl.core.episodes import Images, Message, Prompt, Task, ToolCall, Turn, text_of
from steadyrl.core.errors import InputError
from steadyrl.model.reply_writer import ReplyWriter
from steadyrl.rollout.groups import as_first_shown
from steadyrl.rollout.tools import RolloutTools
from steadyrl.tasks.agents.calls import lone_call_name
from steadyrl.tasks.agents.tool_state import row_tools
from steadyrl.tasks.agents.tools import RESULT_PREFIX
from steadyrl.tasks.demonstrations import AS_SHOWN, BLANK, Demonstration, count_images


class DemonstrationPlayer:
    def __init__(self, tools: RolloutTools) -> None:
        self._tools, self._chat, self._writer = tools, tools.chat, ReplyWriter(tools.chat)
        env = tools.pool.spec if tools.pool else None
        self._is_native = bool(env and env.is_native)
        self._is_text_env = bool(env and not (env.is_native or env.agent))

    def turns(self, demonstration: Demonstration) -> list[Turn]:
        """The replies that are trained on. They have no log-probs, since nothing has sampled them."""
        try:
            return list(self._play(demonstration))
        except ValueError as error:
            raise InputError(f"{demonstration.task.place}: {error}.") from None

    def _play(self, demonstration: Demonstration) -> Iterator[Turn]:
        task, completion = self._first_shown(demonstration.task), demonstration.completion
        is_begun = task.messages[-1]["role"] == "assistant"
        places = [at for at, message in enumerate(completion) if message["role"] == "assistant"]
        self._refuse_what_no_episode_has(task, completion, is_begun)
        prompt, images, history = self._chat.render(task), demonstration.images, task
        for at, following in zip(places, [*places[1:], None], strict=True):
            reply = completion[at]
            ids = self._writer.ids(reply, is_begun)
            turn = Turn(prompt, ids, (0.0,) * len(ids), "stop")
            if reply.get("weight", 1):
                yield turn
            if following is not None:
                added = list(map(self._as_observed, completion[at + 1 : following]))
                shown, images = images[: count_images(added)], images[count_images(added) :]
                grown = replace(history, messages=(*history.messages, reply, *added), images=history.images + shown)
                prompt, history = self._next_prompt(turn, history, grown, added, shown), grown

    def _first_shown(self, task: Task) -> Task:
        if task.columns[AS_SHOWN] or not (self._is_native or self._is_text_env):
            return replace(task, tools=() if self._is_text_env else row_tools(task))
        if self._is_text_env and self._has_env_wording(task):
            return task
        return as_first_shown(task, self._tools) or task

    def _has_env_wording(self, task: Task) -> bool:
        """Messages may have been written with the goal's wording and the guidance, or may wait for them."""
        if isinstance(task.prompt, str):
            return False
        system = [message for message in task.messages[:1] if message["role"] == "system"]
        blank = replace(task, messages=(*system, {"role": "user", "content": BLANK}), images=())
        worded = as_first_shown(blank, self._tools) or blank
        text = "\n".join(map(text_of, task.messages))
        return all(piece.strip() in text for one in worded.messages for piece in text_of(one).split(BLANK))

    def _refuse_what_no_episode_has(self, task: Task, completion: Sequence[Message], is_begun: bool) -> None:
        if is_begun and len(completion) > 1:
            raise ValueError("the prompt begins a reply, and further turns follow. Put all of it in the completion")
        if self._is_text_env and any("tool_calls" in message for message in completion):
            raise ValueError('this env reads calls as text. In place of tool_calls, write content such as add(1, "a")')
        offered = [tool["function"]["name"] for tool in task.tools]
        called = (call["function"]["name"] for message in completion for call in message.get("tool_calls", ()))
        unknown = next((name for name in called if offered and name not in offered), None)
        if self._is_text_env and not self._tools.env.spec.name:
            answered = (lone_call_name(text_of(one)) for one in completion[:-1] if one["role"] == "assistant")
            pattern = str(self._tools.env.style.pattern)
            unknown = next((name for name in answered if name and not re.fullmatch(pattern, f"{name}()")), None)
        if unknown:
            raise ValueError(f"a reply calls {unknown}, which is none of the tools that the prompt offers")
        if self._is_text_env and len(completion) > 1 and not self._tools.env.style.transcript:
            raise ValueError("it has several turns, and env.context is fresh. Write a row for each turn")

    def _as_observed(self, message: Message) -> Message:
        """An environment that reads text answers as the user."""
        if self._is_text_env:
            content = message["content"]
            is_bare_result = message["role"] == "tool" and not self._tools.env.spec.name and isinstance(content, str)
            content = RESULT_PREFIX + content.removeprefix(RESULT_PREFIX) if is_bare_result else content
            message = {"role": "user", "content": content}
        return self._chat.defused(message) if self._tools.pool else message

    def _next_prompt(self, turn: Turn, before: Task, grown: Task, added: Sequence[Message], images: Images) -> Prompt:
        """An environment's transcript keeps the ids so far. So does an agent's, while the template only appends."""
        chat, reply = self._chat, grown.messages[len(before.messages)]
        keeps_ids = self._is_native or self._is_text_env
        if self._tools.pool and not keeps_ids:
            earlier, later = chat.trial(before.messages, before.tools), chat.trial(grown.messages, grown.tools)
            keeps_ids = later.startswith(earlier) and reply.get("reasoning_content", "") in later[len(earlier) :]
        if not keeps_ids:
            return chat.render_messages(grown.messages, grown.images, grown.place, grown.tools)
        calls = [ToolCall(call["id"], **call["function"]) for call in reply.get("tool_calls", ())]
        return chat.extend(turn, added, images, grown.place, calls)
