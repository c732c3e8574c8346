"""What the user asked for. A recipe is frozen and holds no derived size; those live in the Plan."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from steadyrl.core.algorithm import Algorithm
from steadyrl.core.fields import SIZE, Count, NonNegative, Positive, Real, Section, Share, Text, Whole, spelled
from steadyrl.core.text import names_a_secret

# Stands in a recipe for rows or a function that were handed over from Python, which no file can hold.
FROM_PYTHON = "<python>"

Size = Annotated[int | Literal["auto"], SIZE]
TopP = Annotated[Share, Field(gt=0)]
TopK = Annotated[Whole, BeforeValidator(lambda value: 0 if value == -1 else value)]  # vLLM spells "off" as -1
Beta = Annotated[Share, Field(lt=1)]
ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value)


def _short_for(key: str) -> BeforeValidator:
    """Let `section: value` stand for `section: {key: value}`."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


class Lora(Section):
    rank: Count = 16
    alpha: Count = 32
    targets: Annotated[tuple[Text, ...], ONE_OR_MANY, Field(min_length=1)] = ("all-linear",)


class Model(Section):
    name: Text
    revision: Text | None = None
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float64"], spelled({"fp32": "float32", "bf16": "bfloat16"})
    ] = "auto"
    device: Text = "auto"
    trust_remote_code: bool = False
    lora: Lora | None = None
    adapter: Text | None = None
    export: Annotated[Literal["merged", "adapter"], spelled()] = "merged"

    @field_validator("lora", mode="before")
    @classmethod
    def _lora_switch(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @field_validator("device")
    @classmethod
    def _known_device(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", value.lower()):
            raise ValueError("should be auto, cpu, mps, cuda or cuda:N")
        return value.lower()

    @model_validator(mode="after")
    def _one_adapter(self) -> Self:
        if self.lora and self.adapter:
            raise ValueError("lora starts a new adapter and adapter continues one. Set one of them to null")
        if self.export == "adapter" and not self.uses_adapter:
            raise ValueError("export is adapter, but no adapter is trained. Set lora or adapter, or remove export")
        return self

    @property
    def uses_adapter(self) -> bool:
        return self.lora is not None or self.adapter is not None


class Data(Section):
    train: Text
    eval: Text | None = None
    subset: Text | None = None
    shuffle: bool = True
    prompt_column: Text = "prompt"
    answer_column: Text = "answer"
    system_prompt: str | None = None
    template: Text | None = None
    chat: bool | None = None
    chat_template: Text | None = None
    chat_template_args: dict[str, JsonValue] = Field(default_factory=dict)
    max_prompt_tokens: Count | None = None
    overlong: Annotated[Literal["error", "drop"], spelled()] = "error"


class RewardSpec(Section):
    function: Text
    name: Text
    weight: Real = 1.0
    args: dict[str, JsonValue] = Field(default_factory=dict)
    timeout_seconds: Annotated[Positive, Field(le=1e6)] | None = None
    on_error: Annotated[Literal["stop", "skip"], spelled()] = "stop"
    isolate: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _name_after_function(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = {"function": given}
        if isinstance(given, dict) and given.get("name") is None:
            return given | {"name": PurePath(str(given.get("function")).rpartition(":")[2]).stem or "reward"}
        return given

    @model_validator(mode="after")
    def _no_secrets(self) -> Self:
        if key := next((key for key in flatten(self.args) if names_a_secret(key.rpartition(".")[2])), None):
            raise ValueError(
                f"args.{key} looks like a secret, and the recipe is saved with the run. "
                "Read it from an environment variable inside the function"
            )
        return self


class Batch(Section):
    prompts_per_step: Count = 8
    group_size: Count = 8
    updates_per_step: Count | None = None
    epochs_per_step: Count = 1
    max_prompts_per_step: Count | None = None


class Sampling(Section):
    max_new_tokens: Count = 256
    temperature: NonNegative = 1.0
    top_p: TopP = 1.0
    top_k: TopK = 0
    min_p: Share = 0.0
    stop_tokens: Annotated[tuple[Text, ...], ONE_OR_MANY] = ()


class Optimizer(Section):
    lr: NonNegative = 1e-6
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive | None = 1.0
    warmup_steps: Whole = 0
    schedule: Annotated[Literal["constant", "linear", "cosine"], spelled()] = "constant"
    final_lr_share: Share = 0.0
    max_nonfinite_updates: Count = 3


class Memory(Section):
    update_micro_batch: Size = "auto"
    experience_micro_batch: Size = "auto"
    sampling_batch: Size = "auto"
    gradient_checkpointing: bool = False
    share_prefix: bool = True


class Eval(Section):
    every: Whole = 0
    at_start: bool = True
    samples_per_task: Count = 1
    max_tasks: Count | None = None
    max_new_tokens: Count | None = None
    temperature: NonNegative | None = None
    top_p: TopP = 1.0
    top_k: TopK = 0
    pass_reward: Real | None = None

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.temperature == 0 and self.samples_per_task > 1:
            raise ValueError("temperature 0 gives the same answer every time. Raise it, or set samples_per_task: 1")
        return self


class Run(Section):
    steps: Count | None = None
    epochs: Positive = 1.0
    seed: Whole = 0
    output: Text | None = None
    save_every: Whole = 50
    keep_last: Count = 2
    logged_groups_per_step: Whole = 16
    trackers: Annotated[tuple[Annotated[Literal["tensorboard", "wandb", "mlflow"], spelled()], ...], ONE_OR_MANY] = ()
    project: Text = "steadyrl"


class Recipe(Section):
    model: Annotated[Model, _short_for("name")]
    data: Annotated[Data, _short_for("train")]
    rewards: Annotated[tuple[RewardSpec, ...], ONE_OR_MANY, Field(min_length=1)]
    algorithm: Algorithm = Algorithm()
    batch: Batch = Batch()
    sampling: Sampling = Sampling()
    optimizer: Optimizer = Optimizer()
    memory: Memory = Memory()
    eval: Eval = Eval()
    run: Run = Run()

    @field_validator("rewards")
    @classmethod
    def _distinct_names(cls, rewards: tuple[RewardSpec, ...]) -> tuple[RewardSpec, ...]:
        """Rewards are logged by name, so the second `score` becomes `score_2`."""
        named: dict[str, RewardSpec] = {}
        for reward in rewards:
            name, copy = reward.name, 1
            while name in named:
                name = f"{reward.name}_{(copy := copy + 1)}"
            named[name] = reward.model_copy(update={"name": name})
        return tuple(named.values())

    @property
    def full_marks(self) -> float:
        """The total when every reward with a positive weight gives 1, less room for rounding."""
        return sum(max(0.0, reward.weight) for reward in self.rewards) - 1e-9

    @property
    def eval_sampling(self) -> Sampling:
        """One answer a task is greedy unless told otherwise; several are drawn at the training temperature."""
        default_temperature = 0.0 if self.eval.samples_per_task == 1 else self.sampling.temperature
        return Sampling(
            max_new_tokens=self.eval.max_new_tokens or self.sampling.max_new_tokens,
            temperature=default_temperature if self.eval.temperature is None else self.eval.temperature,
            top_p=self.eval.top_p,
            top_k=self.eval.top_k,
            stop_tokens=self.sampling.stop_tokens,
        )


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings as one mapping from dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
