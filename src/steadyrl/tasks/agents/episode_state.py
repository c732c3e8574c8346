"""The rules of one episode: what the model is shown, what its replies mean, what it earns and when it ends."""

import difflib
from dataclasses import dataclass, replace

from steadyrl.core.agent import ActionKind, EnvSpec, Wording
from steadyrl.core.episodes import Ending, Exchange, Message, Play, Task, text_of
from steadyrl.core.images import ImageRef
from steadyrl.core.text import without_secrets
from steadyrl.tasks.agents import gui
from steadyrl.tasks.agents.prompts import build_agent_messages, observation_message
from steadyrl.tasks.agents.rules import read_rules
from steadyrl.tasks.agents.worker import CheckedObservation, EnvTraits, ResetRequest, StepRequest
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
    images: tuple[ImageRef, ...]
    continues: bool  # the messages follow the last reply, in place of making a whole prompt


class EpisodeState:
    def __init__(self, task: Task, spec: EnvSpec, style: PromptStyle, seed: int) -> None:
        self.task, self._spec, self._style = task, spec, style
        self._rules = read_rules(task.columns)
        self._goal = text_of(task.messages[-1])
        if task.images:
            self._goal = self._goal.replace(MARKER, "").strip()
        self.reset = ResetRequest(
            {**task.columns, "prompt": self._goal}, seed if self._rules.seed is None else self._rules.seed
        )
        self.ending: Ending | None = None
        self._seen = CheckedObservation()
        self._new_images: tuple[ImageRef, ...] = ()
        self.misspelt: tuple[str, str] | None = None  # a milestone as it was reported, and as the task has it
        self._exchanges: list[Exchange] = []
        self._reply = ""
        self._action: gui.Action | str | None = None
        self._rewards: list[float] = []
        self._reached: dict[str, float] = {}
        self._idle_turns = 0
        self.failure: WorkerFailure | None = None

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

    def act(self, reply: str) -> StepRequest | None:
        """What the environment is to do. With None, the turn is already over."""
        self._reply = self._action = reply
        if self._style.actions == "gui":
            screen = self._seen.images[-1] if self._seen.images else None
            self._action = gui.parse_action(reply, (screen.width, screen.height) if screen else None)
        if self._action is None:
            self.observe(CheckedObservation(unparseable=True))
            return None
        return StepRequest(self._action)

    def observe(self, seen: CheckedObservation | WorkerFailure) -> None:
        action = str(self._action)
        if isinstance(seen, WorkerFailure):
            self._exchanges.append(Exchange(self._reply, action, ""))
            self.fail(seen)
            return
        self._earn(seen)
        self._new_images = seen.images
        if not seen.images and (seen.unparseable or self._style.actions == "gui"):  # the screen is as it was
            seen = replace(seen, images=self._seen.images)
        if seen.unparseable:
            self._exchanges.append(Exchange(self._reply, None, seen.text or self._style.wording.unparseable))
            self._seen = replace(seen, text=seen.text or self._seen.text)
        else:
            self._idle_turns = self._idle_turns_after(action, seen)
            self._exchanges.append(Exchange(self._reply, action, seen.text))
            self._seen = seen
        self.ending = self._ending_after(seen)

    def finish(self, seen: CheckedObservation | WorkerFailure) -> None:
        if isinstance(seen, CheckedObservation):
            self._earn(seen)
        else:
            self.fail(seen)

    def answer(self) -> str:
        """The last reply, unless that called a tool."""
        is_answer = self._exchanges and (self.ending == "done" or not self._spec.tools)
        return self._exchanges[-1].reply if is_answer else ""

    def play(self) -> Play:
        return Play(
            goal=self._goal,
            exchanges=tuple(self._exchanges),
            ending=self.ending or "done",
            reward=sum(self._rewards) if self._rewards else None,
            milestone_reward=sum(self._reached.values(), 0.0) if self._rules.milestones else None,
            milestones=tuple(self._reached),
            error=self.failure.what if self.failure else None,
        )

    def fail(self, failure: WorkerFailure) -> None:
        self.ending, self.failure = "env_failed", replace(failure, what=without_secrets(failure.what))

    def _earn(self, seen: CheckedObservation) -> None:
        if seen.reward is not None:
            self._rewards.append(seen.reward)
        names = {milestone.name.lower(): milestone.name for milestone in self._rules.milestones}
        for reported in (name for name in seen.milestones if name not in names.values()):
            for near in difflib.get_close_matches(reported.lower(), names, n=1, cutoff=0.8):
                self.misspelt = reported, names[near]
        for milestone in self._rules.milestones:
            if milestone.name in seen.milestones or (milestone.pattern and milestone.pattern.search(seen.text)):
                self._reached[milestone.name] = milestone.reward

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
        return "turn_limit" if len(self._exchanges) >= (self._rules.max_turns or self._spec.max_turns) else None


def _on_one_line(action: str) -> str:
    return " ".join(action.rpartition("</think>")[2].split())[:MAX_HISTORY_ENTRY_CHARACTERS]
