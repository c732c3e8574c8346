"""The recipe's `warm_start` and `teacher` sections."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from steadyrl.core.fields import Count, NonNegative, Seconds, Section, Text, Whole, spelled
from steadyrl.core.vllm import server_url


class WarmStart(Section):
    data: Text
    steps: Count | None = None
    demonstrations_per_step: Count = 8
    lr: NonNegative = 2e-5
    schedule: Annotated[Literal["constant", "linear", "cosine"], spelled()] = "constant"


class Teacher(Section):
    name: Text | None = None
    coef: NonNegative = 1.0
    use_rewards: bool = True
    revision: Text | None = None
    adapter: Text | None = None
    quantization: Annotated[Literal["nf4"] | None, spelled({"4bit": "nf4", "4-bit": "nf4"})] = None
    server: Annotated[Text, AfterValidator(server_url)] | None = None
    timeout_seconds: Seconds = 600
    retries: Annotated[Whole, Field(le=100)] = 5

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if not (self.name or self.server):
            raise ValueError("give a name, as in `teacher: {name: FOLDER}`, or the address of a vLLM server")
        if "://" in (self.name or ""):
            raise ValueError("name is an address. Give it as server")
        if self.server and (self.revision or self.adapter or self.quantization):
            raise ValueError("revision, adapter and quantization are for a teacher that steadyrl loads. Remove them")
        return self
