"""What each framework calls the metrics that the detectors read."""

import functools
import re
from dataclasses import dataclass
from typing import Literal

Metric = Literal[
    "reward", "reward_part", "reward_std", "reward_min", "reward_max", "evaluation", "entropy", "kl", "grad_norm",
    "loss", "length", "truncated", "no_signal", "mismatch", "lr", "teacher_kl",
]  # fmt: skip

TITLES: dict[Metric, str] = {  # of those that are checked and drawn
    "reward": "reward",
    "evaluation": "evaluation",
    "entropy": "entropy",
    "grad_norm": "gradient norm",
    "kl": "KL",
    "length": "length",
    "truncated": "truncated share",
    "no_signal": "no-signal share",
    "mismatch": "sampler mismatch",
    "teacher_kl": "teacher KL",
}
# In order of preference. A name that only one framework uses also tells whose log this is.
NAMES: dict[str, dict[Metric, str]] = {
    "steadyrl": {
        "reward": "reward",
        "reward_std": "reward_std",
        "evaluation": "eval/reward",
        "entropy": "entropy",
        "kl": "kl",
        "grad_norm": "grad_norm",
        "loss": "loss",
        "length": "completion_length",
        "truncated": "truncated_share",
        "no_signal": "no_signal_share",
        "mismatch": "logprob_gap_mean logprob_gap",
        "teacher_kl": "teacher_kl",
        "lr": "lr",
    },
    "trl": {
        "reward": "reward",
        "reward_std": "reward_std",
        "evaluation": "eval_reward eval/reward",
        "entropy": "entropy",
        "kl": "kl",
        "grad_norm": "grad_norm",
        "loss": "loss",
        "length": "completions/mean_length completion_length",
        "truncated": "completions/clipped_ratio",
        "no_signal": "frac_reward_zero_std",
        "mismatch": "sampling/sampling_logp_difference/mean",
        "lr": "learning_rate",
    },
    "verl": {
        "reward": "critic/score/mean critic/rewards/mean",
        "reward_min": "critic/score/min",
        "reward_max": "critic/score/max",
        "evaluation": "val-core/",
        "entropy": "actor/entropy actor/entropy_loss",
        "kl": "actor/kl_loss actor/reward_kl_penalty critic/kl",
        "grad_norm": "actor/grad_norm",
        "loss": "actor/pg_loss",
        "length": "response_length/mean",
        "truncated": "response_length/clip_ratio",
        "mismatch": "rollout_corr/k3_kl rollout_corr/kl training/rollout_probs_diff_mean",
        "lr": "actor/lr",
    },
    "easyr1": {
        "reward": "reward/overall critic/score/mean",
        "reward_min": "critic/score/min",
        "reward_max": "critic/score/max",
        "evaluation": "val/reward_score",
        "entropy": "actor/entropy_loss",
        "kl": "actor/kl_loss critic/kl",
        "grad_norm": "actor/grad_norm",
        "loss": "actor/pg_loss",
        "length": "response_length/mean",
        "truncated": "response_length/clip_ratio",
        "lr": "actor/lr",
    },
    "nemo-rl": {
        "reward": "reward",
        "evaluation": "validation/accuracy",
        "entropy": "approx_entropy",
        "kl": "kl_penalty",
        "grad_norm": "grad_norm",
        "loss": "loss",
        "length": "mean_gen_tokens_per_sample",
        "truncated": "truncation_rate",
        "mismatch": "gen_kl_error token_mult_prob_error",
        "lr": "lr",
    },
}
_ONE_OF_SEVERAL: dict[Metric, re.Pattern[str]] = {  # one for each data source or reward function
    "evaluation": re.compile(r"val-core/.*/mean@\d+|val/test_score(/.*)?"),
    "reward_part": re.compile(r"rewards/[^/]+(/mean)?"),
}


@dataclass(frozen=True)
class Meaning:
    name: str  # without a tracker's prefix
    metric: Metric
    rank: int
    frameworks: tuple[str, ...]


@functools.lru_cache(maxsize=20_000)
def meaning_of(key: str) -> Meaning | None:
    name = key.strip().lower().removeprefix("train/")
    found = [
        (framework, metric, names.split().index(name))
        for framework, table in NAMES.items()
        for metric, names in table.items()
        if name in names.split()
    ]
    if found:
        return Meaning(name, found[0][1], max(rank for _, _, rank in found), tuple(one for one, _, _ in found))
    metric = next((metric for metric, pattern in _ONE_OF_SEVERAL.items() if pattern.fullmatch(name)), None)
    return metric and Meaning(name, metric, 9, ("verl",) if metric == "evaluation" else ("trl", "steadyrl"))
