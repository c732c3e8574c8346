"""The rules of one episode: what the model is shown, what its replies mean, what it earns and when it ends."""

import difflib
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from steadyrl.core.agent import ActionKind, EnvSpec, Wording
from steadyrl.core.episodes import (
    Conversation,
    Ending,
    Episode,
    Exchange,
    Images,
    Message,
    Play,
    Task,
    ToolCall,
    ToolReply,
    ToolSchema,
    text_of,
)
from steadyrl.core.errors import InputError
from steadyrl.core.findings import Finding
from steadyrl.core.images import ImageRef
from steadyrl.core.text import excerpt, without_secrets
from steadyrl.tasks.agents import gui
from steadyrl.tasks.agents.calls import after_thinking, lone_call_name
from steadyrl.tasks.agents.prompts import build_agent_messages, observation_message
from steadyrl.tasks.agents.requests import CheckedObservation, EnvRequest, EnvTraits, ResetRequest, StepRequest
from steadyrl.tasks.agents.rules import read_rules
from steadyrl.tasks.isolation import WorkerFailure
from steadyrl.tasks.placeholders import MARKER

MAX_HISTORY_ENTRY_CHARACTERS = 200


@dataclass(frozen=True)
class PromptStyle:
    """The recipe's choices, with what it leaves open filled in from the environment."""

    actions: ActionKind
    transcript: bool
    wording: Wording
    pattern: str | None


def choose_style(spec: EnvSpec, traits: EnvTraits) -> PromptStyle:
    actions = spec.actions or traits.actions
    on_screen, words = actions == "gui", spec.wording
    guidance = next(text for text in (words.guidance, traits.guidance, gui.GUIDANCE * on_screen) if text is not None)
    system = gui.SYSTEM * on_screen if words.system is None else words.system
    return PromptStyle(
        actions=actions,
        transcript=spec.context == "transcript" if spec.context else not on_screen,
        wording=words.model_copy(update={"system": system, "guidance": guidance}),
        pattern=traits.pattern or (gui.PATTERN if on_screen else None),
    )


@dataclass(frozen=True)
class PromptView:
    messages: tuple[Message, ...]
    images: Images
    continues: bool  # the messages follow the last reply, in place of making a whole prompt
    tools: tuple[ToolSchema, ...] = ()
    calls: tuple[ToolCall, ...] = ()  # of the last reply, whose results the messages are


@dataclass(frozen=True)
class TracedCall:
    request: EnvRequest
    reply: CheckedObservation | WorkerFailure
    seconds: float


class EpisodeState:
    """In an environment that reads replies as text. Subclasses serve native tools and agents."""

    def __init__(self, task: Task, spec: EnvSpec, style: PromptStyle, seed: int, round_number: int) -> None:
        self.task, self._spec, self._style = task, spec, style
        self.rules = read_rules(task.columns)
        self.max_turns = self.rules.max_turns or spec.max_turns
        self.failed_attempts: list[tuple[int, int]] = []  # each is the worker, and the turns played on it
        self.restart()
        self.reset = ResetRequest(self._row(), seed if self.rules.seed is None else self.rules.seed, round_number)

    def restart(self) -> None:
        """Forgets all that has been played."""
        self._goal = text_of(self.task.messages[-1])
        if self.task.images:
            self._goal = self._goal.replace(MARKER, "").strip()
        self.ending: Ending | None = None
        self.failure: WorkerFailure | None = None
        self.doubts: dict[object, Finding] = {}  # by what makes each the same as another episode's
        self.trace: list[TracedCall] = []  # for the search for shared state
        self.shown: list[Conversation] = []
        self._seen = CheckedObservation()
        self._new_images: Images = ()
        self._exchanges: list[Exchange] = []
        self._reply = ""
        self._action: gui.Action | str | None = None
        self._rewards: list[float] = []
        self._reached: dict[str, float] = {}
        self._idle_turns = 0

    @property
    def turns_played(self) -> int:
        return len(self._exchanges)

    @property
    def has_observed(self) -> bool:
        return bool(self._seen.text)

    def _row(self) -> dict[str, Any]:
        if [message["role"] for message in self.task.messages] not in (["user"], ["system", "user"]):
            raise InputError(
                f"{self.task.place}: an agent's prompt is one instruction, with or without a system message. "
                "Remove the others."
            )
        return {**self.task.columns, "prompt": self._goal}

    def begin(self, seen: CheckedObservation | WorkerFailure) -> None:
        if isinstance(seen, CheckedObservation):
            self._goal, self._seen = seen.goal or self._goal, seen
        else:
            self.fail(seen)

    def view(self) -> PromptView:
        seen, last = self._seen, self._exchanges[-1] if self._exchanges else None
        if last and self._style.transcript:
            return PromptView((observation_message(last.observation, len(self._new_images)),), self._new_images, True)
        words = self._style.wording
        if self.task.messages[0]["role"] == "system":
            words = words.model_copy(update={"system": text_of(self.task.messages[0])})
        history = [words.unparseable if one.action is None else _on_one_line(one.action) for one in self._exchanges]
        images, turns = self.task.images + seen.images, self._spec.history_turns
        messages = build_agent_messages(
            self._goal, history, observation=seen.text, images=images, history_turns=turns, wording=words
        )
        return PromptView(tuple(messages), images, False)

    def act(self, reply: str, is_thinking: bool = False) -> StepRequest | None:
        """What the environment is to do. With None, the turn is already over.

        A reply `is_thinking` from its start if the prompt has opened a <think>.
        """
        self._remember({"role": "assistant", "content": reply})
        self._reply = self._action = reply
        whole = f"<think>{reply}" if is_thinking else reply
        if self._style.actions == "gui":
            screen = self._seen.images[-1] if self._seen.images else None
            self._action = gui.parse_action(whole, (screen.width, screen.height) if screen else None)
        if self._action is None:
            self.observe(CheckedObservation(unparseable=True))
            return None
        return StepRequest(self._action if self._spec.name else whole)

    def _remember(self, reply: Message) -> None:
        """Call it before the reply has had any effect."""
        view = self.view()
        if view.continues:
            before = self.shown.pop()
            completion = (*before.completion, *view.messages, reply)
            self.shown.append(replace(before, completion=completion, images=before.images + view.images))
        else:
            self.shown.append(Conversation(view.messages, (reply,), view.images, view.tools))

    def observe(self, seen: CheckedObservation | WorkerFailure) -> None:
        action, state = str(self._action), digest_of(self._seen.text, self._seen.images)
        if isinstance(seen, WorkerFailure):
            self._exchanges.append(Exchange(self._reply, action, "", state=state))
            self.fail(seen, by_the_policy=True)
            return
        reward = self._earn(seen)
        self._new_images = seen.images
        if not seen.images and (seen.unparseable or self._style.actions == "gui"):  # the screen is as it was
            seen = replace(seen, images=self._seen.images)
        if seen.unparseable:
            text = seen.text or self._style.wording.unparseable
            self._exchanges.append(Exchange(self._reply, None, text, reward, state))
            if self._spec.is_native or not self._spec.name:
                self.doubt_call(self._reply)
            self._seen = replace(seen, text=seen.text or self._seen.text)
        else:
            self._idle_turns = self._idle_turns_after(action, seen)
            self._exchanges.append(Exchange(self._reply, action, seen.text, reward, state))
            self._seen = seen
            name = lone_call_name(after_thinking(self._reply)) if seen.done and not seen.text else None
            if name and (self._spec.is_native or not self._spec.name):
                message = f"An answer to {self.task.place} looks like a call of {excerpt(name)}, which is not a tool."
                self.doubts["lone"] = Finding("unknown-tool", "warning", message, "It is scored as the final answer.")
        self.ending = self._ending_after(seen)

    def finish(self, seen: CheckedObservation | WorkerFailure) -> None:
        if isinstance(seen, CheckedObservation):
            self._earn(seen)
        else:
            self.fail(seen)

    def result(self) -> Episode:
        """As yet without its turns. Its text is the last reply, unless that called a tool."""
        is_answer = self._exchanges and (self.ending == "done" or self._spec.has_own_reward)
        penalty = {"timed_out": self._spec.timeout_reward, "crashed": self._spec.crash_reward}.get(str(self.ending))
        return Episode(
            (), self._exchanges[-1].reply if is_answer else "", penalty, play=self.play(), shown=tuple(self.shown)
        )

    def play(self) -> Play:
        return Play(
            goal=self._goal,
            exchanges=tuple(self._exchanges),
            ending=self.ending or "done",
            reward=sum(self._rewards) if self._rewards else None,
            milestone_reward=sum(self._reached.values(), 0.0) if self.rules.milestones else None,
            milestones=tuple(self._reached),
            error=self.failure.what if self.failure else None,
        )

    def fail(self, failure: WorkerFailure, by_the_policy: bool = False) -> None:
        """A failure that follows the policy's action gets the recipe's reward for it, if there is one."""
        self.ending, self.failure = "env_failed", replace(failure, what=without_secrets(failure.what))
        if by_the_policy and (self._spec.timeout_reward if failure.timed_out else self._spec.crash_reward) is not None:
            self.ending = "timed_out" if failure.timed_out else "crashed"

    def doubt_call(self, reply: str) -> None:
        message = f"A reply to {self.task.place} has a tool call that cannot be read: {excerpt(reply, 200)}."
        fix = "unparseable_share counts such replies. If all are like it, check env.tool_format and max_new_tokens."
        self.doubts.setdefault("malformed", Finding("malformed-tool-call", "warning", without_secrets(message), fix))

    def doubt_native_calls(self, reply: ToolReply, tools: Iterable[ToolSchema]) -> None:
        if reply.is_malformed:
            self.doubt_call(reply.text)
        if reply.quotes_a_call:
            message = f"A reply to {self.task.place} only quotes a tool call, which is therefore not run."
            self.doubts.setdefault("quoted", Finding("quoted-tool-call", "note", message))
        for name in sorted({call.name for call in reply.calls} - {tool["function"]["name"] for tool in tools}):
            message = f"A reply to {self.task.place} calls {excerpt(name)}, which is not a tool."
            self.doubts.setdefault("unknown", Finding("unknown-tool", "warning", message))

    def _earn(self, seen: CheckedObservation) -> float:
        """Returns what this observation adds."""
        if seen.reward is not None:
            self._rewards.append(seen.reward)
        names = {milestone.name.lower(): milestone.name for milestone in self.rules.milestones}
        for reported in (name for name in seen.milestones if name not in names.values()):
            for near in difflib.get_close_matches(reported.lower(), names, n=1, cutoff=0.8):
                message = f"The environment reports the milestone {reported!r}, which {self.task.place} does not have."
                fix = f"Did you mean {names[near]!r}?"
                self.doubts[reported, near] = Finding("unknown-milestone", "warning", message, fix)
        reached = {
            one.name: one.reward
            for one in self.rules.milestones
            if one.name not in self._reached
            and (one.name in seen.milestones or (one.pattern and one.pattern.search(seen.text)))
        }
        self._reached |= reached
        return (seen.reward or 0.0) + sum(reached.values())

    def _idle_turns_after(self, action: str, seen: CheckedObservation) -> int:
        """On a screen, actions in a row that changed nothing. In text, `ok` may answer anything, so repeats count."""
        unchanged = (seen.text, seen.images) == (self._seen.text, self._seen.images)
        if isinstance(self._action, gui.Action):
            return self._idle_turns + (self._action.kind != "wait") if unchanged else 0
        return self._idle_turns + 1 if unchanged and self._exchanges and self._exchanges[-1].action == action else 1

    def _ending_after(self, seen: CheckedObservation) -> Ending | None:
        if seen.unparseable and (seen.done or self._spec.on_unparseable == "end"):
            return "unparseable"
        if seen.done or (isinstance(self._action, gui.Action) and self._action.kind == "done"):
            return "done"
        least = 1 if self._style.actions == "gui" else 2
        if self._spec.stuck_turns and self._idle_turns >= max(least, self._spec.stuck_turns):
            return "stuck"
        return "turn_limit" if len(self._exchanges) >= self.max_turns else None


def digest_of(text: str, images: Iterable[ImageRef]) -> str:
    return hashlib.sha256(repr((text, [image.digest for image in images])).encode()).hexdigest()[:12]


def _on_one_line(action: str) -> str:
    return " ".join(action.rpartition("</think>")[2].split())[:MAX_HISTORY_ENTRY_CHARACTERS]
