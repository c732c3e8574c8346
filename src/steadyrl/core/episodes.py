"""The records that travel from the data, through sampling and rewards, to the learner."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from steadyrl.core.images import ImageRef

if TYPE_CHECKING:
    import numpy as np

Message = Mapping[str, Any]  # its content is text, or a list of text parts and {"type": "image"} placeholders
TokenIds = tuple[int, ...]
Images = tuple[ImageRef, ...]
Routes: TypeAlias = "np.ndarray"  # [tokens, routers, experts per token]: what a mixture of experts chose
StopReason = Literal["stop", "length", "stop_string"]  # `stop` is by a stop token
Ending = Literal["done", "turn_limit", "stuck", "unparseable", "context_full", "env_failed", "timed_out", "crashed"]
FAILED_ENDINGS = ("env_failed", "timed_out", "crashed")  # the last two only where the recipe gives them a reward
ToolSchema = Mapping[str, Any]  # as chat templates take it: {"type": "function", "function": {"name": ...}}


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "<image>") for part in content)


@dataclass(frozen=True)
class Task:
    """One row of data. It knows no tokenizer."""

    index: int
    place: str  # for messages, as in "tasks.jsonl:12"
    prompt: str | list[Message]  # as the row gave it; this is what rewards receive
    messages: tuple[Message, ...]
    columns: Mapping[str, Any]
    images: tuple[ImageRef, ...] = ()  # one for each placeholder in the messages
    tools: tuple[ToolSchema, ...] = ()  # that the chat template shows


@dataclass(frozen=True)
class Prompt:
    """Messages as the model sees them. An image is one placeholder in the text, and all of its tokens in the ids."""

    text: str
    ids: TokenIds
    images: tuple[ImageRef, ...] = ()

    def extends(self, ids: TokenIds, images: tuple[ImageRef, ...]) -> bool:
        return self.ids[: len(ids)] == ids and self.images[: len(images)] == images


@dataclass(frozen=True)
class Turn:
    """One reply, exactly as it was sampled."""

    prompt: Prompt
    sampled_ids: TokenIds
    logprobs: tuple[float, ...]
    stop_reason: StopReason
    # How many tokens top-k, top-p and min-p left to choose from at each position; None where they were off.
    choices: tuple[int, ...] | None = None
    # What a constraint allowed at each position, one bit a token, lowest first; None where there was none.
    allowed: tuple[bytes, ...] | None = field(default=None, repr=False)
    # Of the tokens that the model read for this turn: all but the last, less those of a turn that this one continues.
    routes: "Routes | None" = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        lengths = {len(values) for values in (self.logprobs, self.choices, self.allowed) if values is not None}
        if not self.sampled_ids or lengths != {len(self.sampled_ids)}:
            raise ValueError("a turn holds at least one sampled id, and one log-prob for each")

    @property
    def spoken_ids(self) -> TokenIds:
        return self.sampled_ids[:-1] if self.stop_reason == "stop" else self.sampled_ids


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Mapping[str, Any]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in self.arguments.items())})"

    def in_a_message(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": dict(self.arguments)}}


@dataclass(frozen=True)
class ToolReply:
    """A reply, read in the model's own tool format."""

    text: str  # all of it, as rewards read it
    content: str  # without its thinking and its calls
    reasoning: str | None = None
    calls: tuple[ToolCall, ...] = ()
    is_malformed: bool = False  # it tries to call a tool, and that cannot be read
    quotes_a_call: bool = False  # it holds one that it only talks about

    def message(self) -> Message:
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [call.in_a_message() for call in self.calls]
        return message


@dataclass(frozen=True)
class Exchange:
    """What came of one turn in an environment."""

    reply: str
    action: str | None  # as it was understood; None if the reply was unparseable
    observation: str
    reward: float = 0.0  # the environment's for this turn, and that of the milestones which it reached
    state: str = ""  # a digest of the observation that the reply was made to


@dataclass(frozen=True)
class Play:
    """How an episode in an environment went."""

    goal: str
    exchanges: tuple[Exchange, ...]
    ending: Ending
    reward: float | None = None  # the environment's own, if it gave any
    milestone_reward: float | None = None  # None if the task has no milestones
    milestones: tuple[str, ...] = ()
    error: str | None = None


@dataclass(frozen=True)
class Conversation:
    """Turns as messages, which any model could be shown. An episode has several if its prompts start afresh."""

    prompt: tuple[Message, ...]
    completion: tuple[Message, ...]  # from the first reply to the last
    images: Images = ()
    tools: tuple[ToolSchema, ...] = ()


@dataclass(frozen=True)
class Episode:
    """One rollout of a task. A `reward` of None means that it could not be scored, which is not a reward of 0."""

    turns: tuple[Turn, ...]  # empty only if the environment failed to reset
    text: str  # the last reply
    reward: float | None = None  # the weighted sum of the recipe's rewards
    rewards: Mapping[str, float | None] = field(default_factory=dict)
    notes: Mapping[str, Any] = field(default_factory=dict)
    play: Play | None = None
    message: Message | None = None  # the last reply with its thinking set apart, if the model's format is known
    conversation: tuple[Message, ...] = ()  # with native tools, every reply and result after the prompt
    environment: Any = field(default=None, repr=False, compare=False)  # an EnvSnapshot, until rewards have seen it
    shown: tuple[Conversation, ...] = field(default=(), repr=False)  # in an environment

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)

    @property
    def ending(self) -> Ending:
        return self.play.ending if self.play else "done"

    @property
    def truncated(self) -> bool:
        return self.ending == "context_full" or any(turn.stop_reason == "length" for turn in self.turns)

    @property
    def outcome(self) -> Literal["finished", "truncated", "unscored"] | Ending:
        if self.reward is None and self.ending != "env_failed":
            return "unscored"
        return self.ending if self.ending != "done" else "truncated" if self.truncated else "finished"


@dataclass(frozen=True)
class Group:
    """The rollouts of one task in one step."""

    task: Task
    episodes: tuple[Episode, ...]
    greedy: Episode | None = None  # ReMax's baseline; never trained on
