"""An episode with native tools: the row's own messages, then calls and their results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from steadyrl.core.episodes import Episode, Message, Task, ToolReply, ToolSchema
from steadyrl.core.errors import InputError, did_you_mean
from steadyrl.core.findings import Finding
from steadyrl.core.text import excerpt
from steadyrl.tasks.agents.episode_state import EpisodeState, PromptView
from steadyrl.tasks.agents.requests import CallRequest, CheckedObservation, EnvTraits
from steadyrl.tasks.agents.tool_host import ENVIRONMENT_COLUMN
from steadyrl.tasks.cells import structured
from steadyrl.tasks.isolation import WorkerFailure


class ToolEpisodeState(EpisodeState):
    """Its task has the tools that it is shown."""

    def restart(self) -> None:
        super().restart()
        self._conversation: list[Message] = []
        self._last = ToolReply("", "")
        self._rounds = 0
        self._environment = None

    def _row(self) -> dict[str, Any]:
        return row_as_given(self.task)

    def begin(self, seen: CheckedObservation | WorkerFailure) -> None:
        super().begin(seen)
        self._goal += self._seen.text

    def view(self) -> PromptView:
        seen = self._seen
        if self._exchanges:
            told: Message = {"role": "user", "content": self._exchanges[-1].observation}
            return PromptView(seen.messages or (told,), self._new_images, True, calls=self._last.calls)
        *earlier, last = self.task.messages
        for added in seen.messages:
            last = {**last, "content": _joined(last["content"], added["content"])}
        return PromptView((*earlier, last), self.task.images + seen.images, False, self.task.tools)

    def call(self, reply: ToolReply) -> CallRequest | None:
        """What the tools are to do. With None, the turn is already over."""
        self._remember(reply.message())
        self._reply, self._last = reply.text, reply
        self._action = "\n".join(map(str, reply.calls)) or reply.text
        self._conversation.append(reply.message())
        offered = frozenset(tool["function"]["name"] for tool in self.task.tools)
        self.doubt_native_calls(reply, self.task.tools)
        has_code = self._spec.name or self._spec.tools or self._spec.mcp
        if reply.calls and has_code and self._rounds != self._spec.max_tool_rounds:
            self._rounds += 1
            return CallRequest(reply.calls, offered)
        self.observe(CheckedObservation(done=not reply.is_malformed, unparseable=reply.is_malformed))
        if reply.calls and has_code:
            self.ending = "turn_limit"
        return None

    def observe(self, seen: CheckedObservation | WorkerFailure) -> None:
        super().observe(seen)
        self._conversation += seen.messages if isinstance(seen, CheckedObservation) else ()
        if self.ending == "turn_limit" and "max_turns" not in self._spec.model_fields_set:
            message = (
                f"An episode of {self.task.place} was still calling tools after {self.max_turns} turns, and was ended."
            )
            self.doubts["limit"] = Finding("turn-limit", "note", message, "To allow more, raise env.max_turns.")

    def finish(self, seen: CheckedObservation | WorkerFailure) -> None:
        super().finish(seen)
        self._environment = seen.environment if isinstance(seen, CheckedObservation) else None

    def result(self) -> Episode:
        is_answer = self.ending == "done"
        return replace(
            super().result(),
            text=self._last.text if is_answer else "",
            message=self._last.message() if is_answer else None,
            conversation=tuple(self._conversation),
            environment=self._environment,
        )


def row_as_given(task: Task) -> dict[str, Any]:
    """Columns hold only the paths of images, so the images themselves are added."""
    images = {"images": [image.open() for image in task.images]} if task.images else {}
    return {**task.columns, **images, "prompt": task.prompt}


def tools_for(task: Task, traits: EnvTraits) -> tuple[ToolSchema, ...]:
    """Those of the task's environment, or the ones that its `tools` column names or describes."""
    name = None if None in traits.schemas else str(task.columns.get(ENVIRONMENT_COLUMN))
    if name not in traits.schemas:
        hint = did_you_mean(str(name), map(str, traits.schemas))
        raise InputError(f"{task.place}: {ENVIRONMENT_COLUMN} is {name}, which environment_factory lacks. {hint}")
    runnable = {schema["function"]["name"]: schema for schema in traits.schemas[name]}
    cell = task.columns.get("tools")
    cell = structured(cell) if isinstance(cell, str) else cell
    entries = cell if isinstance(cell, list) else [cell]
    is_the_environments = (
        traits.scores and cell and not any(isinstance(one, Mapping) or str(one) in runnable for one in entries)
    )
    if cell is None or cell == "" or is_the_environments:
        if not (runnable or traits.scores):
            raise InputError(f"{task.place}: the row has no tools. Give it a `tools` column, or set env.tools.")
        return tuple(runnable.values())
    return tuple(_row_tool(entry, runnable, task.place) for entry in entries)


def row_tools(task: Task) -> tuple[ToolSchema, ...]:
    """The schemas in its `tools` column, where no environment has a say."""
    cell = task.columns.get("tools")
    cell = structured(cell) if isinstance(cell, str) else cell
    return tuple(_row_tool(entry, {}, task.place) for entry in (cell if isinstance(cell, list) else [cell]) if entry)


def _row_tool(entry: Any, runnable: Mapping[str, ToolSchema], place: str) -> ToolSchema:
    entry = structured(entry) if isinstance(entry, str) else entry
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else entry
    if not isinstance(name, str) or not (function or runnable):
        raise InputError(
            f"{place}: the tool {excerpt(entry)} should be a JSON schema with a name, or one of env.tools."
        )
    if runnable and name not in runnable:
        raise InputError(f"{place}: the row's tool {name} is none that env can run. {did_you_mean(name, runnable)}")
    return {"type": "function", "function": function} if function else runnable[name]


def _joined(first: str | Sequence[Any], second: str | Sequence[Any]) -> Any:
    if isinstance(first, str) and isinstance(second, str):
        return first + second
    contents = ([{"type": "text", "text": one}] if isinstance(one, str) else one for one in (first, second))
    return [part for parts in contents for part in parts]
