"""Proves that a server samples from the learner's weights, by their log-probs for the same few tokens."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from steadyrl.core.episodes import TokenIds, Turn
from steadyrl.core.errors import RunError
from steadyrl.core.findings import Finding, Notify
from steadyrl.inference.vllm.needs import ServerNeeds
from steadyrl.inference.vllm.server import Server

Score = Callable[[Sequence[Turn]], list[float]]  # the learner's log-prob of each sampled token

# Gaps, in nats. Rounding gives about 1e-5 in float32, and a few hundredths in 16 bits.
_EXACT_GAP, _EXACT_LIMIT = 5e-4, 5e-3
_ROUNDED_LIMIT, _OTHER_MODEL_GAP = 0.25, 0.6
_NOTICEABLE_GAP = 0.01
_GROWTH = 4
_LEAST_SHARE_MOVED = 0.2  # of what the learner's log-probs have


@dataclass(frozen=True)
class _Reading:
    ids: list[TokenIds]
    of_server: list[float]
    of_learner: list[float]


class SyncCheck:
    def __init__(self, needs: ServerNeeds, notify: Notify) -> None:
        self._needs, self._notify = needs, notify
        self._limits: dict[Server, float] = {}
        self._earliest: dict[Server, _Reading] = {}  # of the readings in which it drew its latest ids
        self._told_gap: float | None = None

    def prove(self, server: Server, turns: Sequence[Turn], score: Score) -> None:
        of_server = [logprob for turn in turns for logprob in turn.logprobs]
        now = _Reading([turn.sampled_ids for turn in turns], of_server, score(turns))
        # A low temperature magnifies rounding.
        gaps = [
            gap * min(1.0, self._needs.recipe.sampling.temperature) for gap in _distances(of_server, now.of_learner)
        ]
        gap = statistics.fmean(gaps)
        if server not in self._limits:
            self._limits[server] = self._first_limit(server, gap)
        before = self._earliest.get(server)
        if before is None or before.ids != now.ids:
            before = self._earliest[server] = now
        # Medians, since in 16 bits a near tie between experts can move a single token far.
        learner_moved = statistics.median(_distances(before.of_learner, now.of_learner))
        server_moved = statistics.median(_distances(before.of_server, now.of_server))
        has_stood_still = learner_moved > 2 * _NOTICEABLE_GAP and server_moved < _LEAST_SHARE_MOVED * learner_moved
        if has_stood_still or statistics.median(gaps) > self._limits[server]:
            raise RunError(
                f"vLLM at {server.url} said that it had loaded new weights, but they have not changed as the learner's "
                f"have: their log-probs differ by {gap:.2g} a token. {self._likely_cause([server])}"
            )

    def _first_limit(self, server: Server, gap: float) -> float:
        is_wide = self._needs.dtype == "float32"
        is_exact = is_wide and server.dtype == "float32" and not server.is_quantised
        if not gap <= (10 * _EXACT_LIMIT if is_exact else _OTHER_MODEL_GAP):
            raise RunError(
                f"vLLM at {server.url} does not run the learner's model: their log-probs differ by {gap:.2g} a token. "
                f"Serve {self._needs.base_name}, and start it again if it has served another run."
            )
        may_be_exact = is_wide and not (self._needs.is_narrower(server.dtype) or server.is_quantised)
        return _EXACT_LIMIT if may_be_exact and gap < _EXACT_GAP else max(_ROUNDED_LIMIT, _GROWTH * gap)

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


def _distances(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [abs(one - other) for one, other in zip(first, second, strict=True)]
