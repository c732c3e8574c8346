"""Makes a step's samples from rollouts, and refills the groups that dynamic sampling drops."""

from collections.abc import Sequence
from dataclasses import dataclass

from steadyrl.backends.backend import Backend
from steadyrl.core.episodes import Group
from steadyrl.core.errors import RunError, did_you_mean
from steadyrl.core.findings import Finding
from steadyrl.core.seeds import training_stream
from steadyrl.learning.samples import SampleBatch
from steadyrl.rollout.dynamic_sampling import GroupVerdict, explain_shortfall, judge_group
from steadyrl.rollout.groups import RolloutRequest, RolloutRound
from steadyrl.tasks.order import Cursor, TaskOrder
from steadyrl.training.credit import Credit, assign_credit
from steadyrl.training.setup import Setup


@dataclass(frozen=True)
class RolloutBatch:
    sampled: tuple[Group, ...]
    verdicts: tuple[GroupVerdict, ...]  # one for each sampled group
    kept_groups: int
    credit: Credit  # of the kept groups
    samples: SampleBatch
    rounds: int
    recomputed_tokens: int | None
    cursor: Cursor  # after this step
    was_ahead: bool  # its first round was sampled with the weights of one step before


class RolloutSource:
    def __init__(self, setup: Setup, backend: Backend) -> None:
        self._setup, self._backend = setup, backend
        self._order = TaskOrder(len(setup.tasks), setup.recipe.data.shuffle, setup.recipe.run.seed)
        self._ahead: RolloutRound | None = None  # the next step's first round
        self._unseen_components = set(setup.recipe.algorithm.components)

    def publish(self, steps_done: int) -> None:
        """Afterwards the engine has the current weights, and it and the environments are free."""
        if self._ahead:
            self._ahead.background.wait()
        self._backend.publish(steps_done)

    def next(self, steps_done: int, cursor: Cursor) -> RolloutBatch:
        """Changes no weight and no cursor, so it can be abandoned at any moment."""
        recipe, plan, engine = self._setup.recipe, self._setup.plan, self._backend.engine
        self.publish(steps_done)
        ahead, self._ahead = self._ahead, None
        sampled: list[Group] = []
        verdicts: list[GroupVerdict] = []
        kept: list[Group] = []
        taken: set[int] = set()
        rounds = recomputed_tokens = 0
        while needed := min(plan.prompts_per_step - len(kept), plan.max_prompts_per_step - len(sampled)):
            positions, cursor = self._order.take(cursor, needed, taken)
            taken.update(positions)
            running = ahead if ahead and not rounds else self._start(positions, steps_done)
            for group in running.result():
                sampled.append(group)
                verdicts.append(judge_group(group, recipe))
                if verdicts[-1] == "mixed" or not recipe.drops_groups:
                    kept.append(group)
            rounds += 1
            recomputed_tokens += engine.recomputed_tokens or 0
        shortfall = explain_shortfall(steps_done + 1, len(kept), verdicts, recipe, plan)
        if shortfall:
            self._setup.notify(shortfall)
        if recipe.vllm and recipe.vllm.sample_ahead and steps_done + 1 < plan.steps:
            self._ahead = self._start(self._order.take(cursor, plan.prompts_per_step)[0], steps_done + 1)
        if self._setup.vllm:
            self._setup.vllm.sleep()
        self._look_for_components(sampled)
        credit = assign_credit(kept, self._backend)
        witness = next((turn for group in sampled for episode in group.episodes for turn in episode.turns), None)
        samples = SampleBatch([rollout.samples(number) for number, rollout in enumerate(credit.rollouts)], witness)
        recomputed = None if engine.recomputed_tokens is None else recomputed_tokens
        return RolloutBatch(
            tuple(sampled), tuple(verdicts), len(kept), credit, samples, rounds, recomputed, cursor, ahead is not None
        )

    def close(self) -> None:
        if self._ahead:
            self._ahead.background.cancel()

    def _start(self, positions: Sequence[int], steps_done: int) -> RolloutRound:
        setup, recipe = self._setup, self._setup.recipe
        request = RolloutRequest(
            tasks=[setup.tasks[position] for position in positions],
            group_size=setup.plan.group_size,
            sampling=recipe.sampling,
            stream=training_stream(recipe.run.seed, steps_done + 1),
            steps_done=steps_done,
            with_greedy=recipe.algorithm.baseline == "greedy",
        )
        for task in request.tasks:
            setup.announce_group(steps_done + 1, task)
        return RolloutRound(setup.tools, setup.plan, self._backend.engine, request)

    def _look_for_components(self, groups: Sequence[Group]) -> None:
        """The parts of a reward are known only once it has been called, and some tasks may lack one."""
        episodes = (episode for group in groups for episode in group.episodes)
        known = {name for episode in episodes for name, value in episode.rewards.items() if value is not None}
        self._unseen_components -= known
        has_none = len(self._unseen_components) == len(self._setup.recipe.algorithm.components)
        for name in sorted(name for name in self._unseen_components if name.partition("/")[0] in known):
            message, fix = (
                f"algorithm.components has {name}, which that reward has not given.",
                did_you_mean(name, known),
            )
            if has_none:
                raise RunError(f"{message} {fix}")
            self._setup.notify(Finding("component-missing", "warning", message, fix))
