"""The recipe's `algorithm` section: independent choices, and the presets that name published sets of them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from steadyrl.core.fields import Count, NonNegative, Positive, Real, Section, Share, Text, spelled

Preset = Literal["grpo", "dapo", "dr-grpo", "gspo", "cispo", "sapo", "rloo", "reinforce++", "remax", "gigpo", "gdpo"]

# What each preset changes from the defaults below, which are GRPO's.
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dapo": {"clip_high": 0.28, "averaging": "token", "dynamic_sampling": True, "overlong_penalty": 1.0},
    "dr-grpo": {"scaling": "none", "averaging": "constant"},
    "gspo": {"ratio": "sequence", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"clipping": "weight", "clip_low": 1.0, "clip_high": 4.0, "averaging": "token"},
    "sapo": {"clipping": "soft"},
    "rloo": {"baseline": "leave-one-out", "scaling": "none", "averaging": "sum"},
    "reinforce++": {"baseline": "batch", "scaling": "batch", "averaging": "token"},
    "remax": {"baseline": "greedy", "scaling": "none", "averaging": "sum"},
    "gigpo": {"credit": "gigpo", "gamma": 0.95},
    "gdpo": {"aggregation": "normalize-then-sum", "scaling": "batch"},
}
# TRL's name for each pair of clipping and averaging that it has.
TRL_LOSS_TYPES = {
    ("hard", "sequence"): "grpo",
    ("hard", "token"): "dapo",
    ("hard", "constant"): "dr_grpo",
    ("hard", "sum"): "luspo",
    ("weight", "token"): "cispo",
    ("soft", "sequence"): "sapo",
}
_AGGREGATION_ALIASES = {"sum_then_normalize": "sum", "normalize_then_sum": "normalize-then-sum"}  # TRL's
_PRESET_ALIASES = {
    "dr_grpo": "dr-grpo",
    "dr.grpo": "dr-grpo",
    "drgrpo": "dr-grpo",
    "reinforce_plus_plus": "reinforce++",
}


class Algorithm(Section):
    preset: Annotated[Preset, spelled(_PRESET_ALIASES)] = "grpo"

    baseline: Annotated[Literal["group", "leave-one-out", "batch", "greedy", "none"], spelled()] = "group"
    scaling: Annotated[Literal["group", "batch", "none"], spelled()] = "group"
    std_epsilon: Positive = 1e-4
    aggregation: Annotated[Literal["sum", "normalize-then-sum"], spelled(_AGGREGATION_ALIASES)] = "sum"
    components: dict[Text, Real] = Field(default_factory=dict)
    credit: Annotated[Literal["episode", "return", "gigpo"], spelled()] = "episode"
    gamma: Share = 1.0
    turn_weight: NonNegative = 1.0

    ratio: Annotated[Literal["token", "sequence"], spelled()] = "token"
    clipping: Annotated[Literal["hard", "weight", "soft", "none"], spelled()] = "hard"
    clip_low: Share = 0.2
    clip_high: NonNegative = 0.2
    dual_clip: Annotated[Real, Field(gt=1)] | None = None
    soft_tau_positive: Positive = 1.0
    soft_tau_negative: Positive = 1.05
    averaging: Annotated[Literal["sequence", "token", "constant", "sum"], spelled()] = "sequence"

    kl_coef: NonNegative = 0.0
    kl_estimator: Annotated[Literal["k1", "k2", "k3", "abs"], spelled()] = "k3"
    kl_times_ratio: bool = False
    kl_in_reward: bool = False
    entropy_coef: NonNegative = 0.0
    importance_sampling: Annotated[
        Literal["none", "token-truncate", "token-mask", "sequence-truncate", "sequence-mask"], spelled()
    ] = "none"
    importance_cap: Annotated[Real, Field(ge=1)] = 2.0
    routing_replay: bool = False

    dynamic_sampling: bool = False
    filter_reward: str | None = None
    overlong_penalty: NonNegative = 0.0
    overlong_buffer_tokens: Count | None = None
    mask_truncated: bool = False

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = {"preset": given}
        if not isinstance(given, dict):
            return given
        name = str(given.get("preset", "grpo")).lower()
        values = PRESETS.get(_PRESET_ALIASES.get(name, name), {}) | given
        if values.get("clip_high") is None:
            values["clip_high"] = values.get("clip_low", cls.model_fields["clip_low"].default)
        if values.get("kl_in_reward") is True:
            values.setdefault("kl_estimator", "k1")
        return values

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        if self.dual_clip is not None and self.clipping != "hard":
            raise ValueError(f"dual_clip acts only with clipping: hard, and clipping is {self.clipping}. Remove one")
        if self.gamma != 1 and self.credit == "episode":
            raise ValueError("gamma discounts the turns of an episode, and credit is episode. Set credit: return")
        if self.turn_weight != 1 and self.credit != "gigpo":
            raise ValueError("turn_weight acts only with credit: gigpo. Set that, or remove turn_weight")
        if self.filter_reward is not None and not self.dynamic_sampling:
            raise ValueError("filter_reward acts only with dynamic_sampling: true. Set that, or remove filter_reward")
        if self.overlong_buffer_tokens is not None and not self.overlong_penalty:
            raise ValueError("overlong_buffer_tokens acts only with overlong_penalty above 0. Set that, or remove it")
        if self.kl_in_reward and self.kl_times_ratio:
            raise ValueError("kl_times_ratio acts on a KL in the loss, and kl_in_reward is true. Remove one")
        if self.components and self.aggregation == "sum":
            raise ValueError("components acts only with the gdpo preset. Set that, or remove components")
        return self

    @model_validator(mode="after")
    def _refuse_what_gdpo_would_cancel(self) -> Self:
        clashing = {
            "kl_in_reward": self.kl_in_reward,
            "overlong_penalty": self.overlong_penalty,
            "credit": self.credit != "episode",
            "baseline: greedy": self.baseline == "greedy",
        }
        key = next(filter(clashing.get, clashing), None)
        if key and self.aggregation != "sum":
            raise ValueError(f"{key} works on the total reward, and gdpo normalises each reward apart. Remove one")
        return self

    @property
    def has_kl_loss(self) -> bool:
        return self.kl_coef > 0 and not self.kl_in_reward

    @property
    def compares_within_groups(self) -> bool:
        uses_groups = self.scaling == "group" or self.dynamic_sampling or self.aggregation != "sum"
        return self.baseline in ("group", "leave-one-out") or uses_groups
