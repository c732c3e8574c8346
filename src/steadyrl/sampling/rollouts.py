"""Turns tasks into groups of unscored episodes."""

from collections.abc import Sequence

from steadyrl.core.episodes import Episode, Group, Task, Turn
from steadyrl.core.recipe import Sampling
from steadyrl.core.seeds import derive_seed
from steadyrl.model.chat import Chat
from steadyrl.sampling.sampler import Request, Sampler


def roll_out(
    sampler: Sampler,
    chat: Chat,
    tasks: Sequence[Task],
    group_size: int,
    settings: Sampling,
    stream: tuple[int | str, ...],
    with_greedy: bool = False,
) -> list[Group]:
    """Each rollout is seeded by `stream`, its task and its number in the group, and by nothing else."""
    requests = [
        Request(chat.render(task), tuple(derive_seed(*stream, task.index, sample) for sample in range(group_size)))
        for task in tasks
    ]

    def episode(turn: Turn) -> Episode:
        spoken = turn.sampled_ids[:-1] if turn.stop_reason == "stop" else turn.sampled_ids
        return Episode((turn,), chat.decode(spoken))

    sampled = [tuple(map(episode, turns)) for turns in sampler.sample(requests, settings)]
    greedy: Sequence[Episode | None] = [None] * len(tasks)
    if with_greedy:
        once = [Request(request.prompt, (0,)) for request in requests]
        greedy = [episode(turn) for (turn,) in sampler.sample(once, settings.model_copy(update={"temperature": 0.0}))]
    return [Group(*parts) for parts in zip(tasks, sampled, greedy, strict=True)]
