"""Proves that a server samples from the learner's weights, by their log-probs for the same few tokens."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from steadyrl.core.episodes import Turn
from steadyrl.core.errors import RunError
from steadyrl.core.findings import Finding, Notify
from steadyrl.inference.vllm.needs import ServerNeeds
from steadyrl.inference.vllm.server import Server

Score = Callable[[Sequence[Turn]], list[float]]  # the learner's log-prob of each sampled token

# Mean gaps, in nats. Rounding gives about 1e-5 in float32, and a few hundredths in 16 bits.
_EXACT_GAP, _EXACT_LIMIT = 5e-4, 5e-3
_ROUNDED_LIMIT, _OTHER_MODEL_GAP = 0.25, 0.6
_NOTICEABLE_GAP = 0.01
_GROWTH = 4


@dataclass(frozen=True)
class _Reading:
    of_server: list[float]
    of_learner: list[float]


class SyncCheck:
    def __init__(self, needs: ServerNeeds, notify: Notify) -> None:
        self._needs, self._notify = needs, notify
        self._limits: dict[Server, float] = {}
        self._last_moved: dict[Server, _Reading] = {}
        self._told_gap: float | None = None

    def prove(self, server: Server, turns: Sequence[Turn], score: Score) -> None:
        now = _Reading([logprob for turn in turns for logprob in turn.logprobs], score(turns))
        gap = _distance(now.of_server, now.of_learner)
        if server not in self._limits:
            is_exact = (server.dtype, self._needs.dtype, server.is_quantised) == ("float32", "float32", False)
            if not gap <= (10 * _EXACT_LIMIT if is_exact else _OTHER_MODEL_GAP):
                raise RunError(
                    f"vLLM at {server.url} does not run the learner's model: their log-probs differ by {gap:.2g} a "
                    f"token. Serve {self._needs.base_name}, and start it again if it has served another run."
                )
            self._limits[server] = _EXACT_LIMIT if gap < _EXACT_GAP else max(_ROUNDED_LIMIT, _GROWTH * gap)
        before = self._last_moved.get(server)
        if before is None or before.of_server != now.of_server:
            before = self._last_moved[server] = now
        has_stood_still = _distance(before.of_learner, now.of_learner) > 2 * _NOTICEABLE_GAP
        if has_stood_still or gap > self._limits[server]:
            raise RunError(
                f"vLLM at {server.url} said that it had loaded new weights, but they have not changed as the learner's "
                f"have: their log-probs differ by {gap:.2g} a token. {self._likely_cause([server])}"
            )

    def watch(self, step: int, gap: float, servers: Sequence[Server]) -> None:
        """Takes the mean gap over a step's rollouts, which shows a drift on the tasks before the probe does."""
        if self._told_gap is None:
            self._told_gap = gap
        elif gap > max(_NOTICEABLE_GAP, _GROWTH / 2 * self._told_gap):
            message = f"Step {step}: the mean gap between vLLM's log-probs and the learner's has grown to {gap:.2g}."
            self._notify(Finding("vllm-gap-grows", "warning", message, self._likely_cause(servers)))
            self._told_gap = gap

    def _likely_cause(self, servers: Sequence[Server]) -> str:
        needs = self._needs
        if any(needs.is_narrower(server.dtype) for server in servers):
            return f"Its 16 bits round small updates away. Give it --dtype {needs.dtype}."
        if any(server.is_quantised for server in servers):
            return "Its quantisation rounds small updates away. Remove --quantization."
        if needs.lora_rank:
            return "vLLM may not apply a part of the adapter, such as DoRA, modules_to_save or an embedding's."
        if getattr(needs.info.config, "tie_word_embeddings", False):
            return "Some builds do not reload an output head that is tied to the embeddings. Use vllm.launch, or LoRA."
        return "It may not reload all of this model's weights. Look at its log."


def _distance(first: Sequence[float], second: Sequence[float]) -> float:
    return statistics.fmean(abs(one - other) for one, other in zip(first, second, strict=True))
