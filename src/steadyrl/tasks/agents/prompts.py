"""The one function that words an agent's prompt, for training, evaluation, TRL and deployment alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from steadyrl.core.agent import HISTORY_TURNS, Wording
from steadyrl.tasks.agents import gui


def build_agent_messages(
    instruction: str,
    history: Sequence[str | gui.Action] = (),
    *,
    observation: str = "",
    images: int | Sequence[Any] = 1,
    history_turns: int = HISTORY_TURNS,
    wording: Wording | Mapping[str, str] | None = None,
) -> list[dict[str, Any]]:
    """A system message, then a user message: a placeholder for each image, the goal, the last few actions,
    any observed text and the format guidance. Words that `wording` does not give are those for GUI actions.
    """
    words = Wording.model_validate(wording or {})
    system = gui.SYSTEM if words.system is None else words.system
    entries = [history] if isinstance(history, str) else history
    actions = "\n".join(map(str, entries[max(0, len(entries) - history_turns) :]))
    paragraphs = (
        words.goal.replace("{instruction}", instruction) if instruction else "",
        words.history.replace("{actions}", actions) if actions else "",
        observation,
        gui.GUIDANCE if words.guidance is None else words.guidance,
    )
    user = observation_message(
        "\n\n".join(filter(None, paragraphs)), images if isinstance(images, int) else len(images)
    )
    return [{"role": "system", "content": system}, user] if system else [user]


def observation_message(text: str, images: int) -> dict[str, Any]:
    return {"role": "user", "content": [*({"type": "image"} for _ in range(images)), {"type": "text", "text": text}]}
