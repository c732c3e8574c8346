"""The model whose log-probs a policy is distilled from: loaded beside it, or on a vLLM server."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch

from steadyrl.backends.probe import load_policy
from steadyrl.core.findings import Notify
from steadyrl.core.recipe import Recipe
from steadyrl.inference.vllm.scoring import ScoringServer
from steadyrl.learning.micro_batches import Logprobs, MicroBatchRunner
from steadyrl.learning.samples import Sample
from steadyrl.model.info import ModelInfo
from steadyrl.model.merged_sequence import MergedSequence
from steadyrl.model.network import Network
from steadyrl.model.teacher_info import about_the_teacher, teacher_spec


class TeacherModel(Protocol):
    def logprobs(self, samples: Sequence[Sample]) -> Logprobs: ...


class LocalTeacher:
    def __init__(self, recipe: Recipe, info: ModelInfo, beside: Sequence[Network], notify: Notify) -> None:
        """It takes the device and the type of the networks `beside` it, and counts towards their memory."""
        own = beside[0]
        spec = teacher_spec(recipe, info.images is not None)
        recipe = recipe.model_copy(update={"model": spec}).changed(
            model={"device": str(own.device), "dtype": str(own.compute_dtype).removeprefix("torch.")},
            algorithm={"routing_replay": False},
            memory={"gradient_checkpointing": False, "offload_activations": False},
        )
        with about_the_teacher():
            self.policy = load_policy(recipe, info, notify, is_frozen=True)
        network = self.policy.network
        teacher_bytes, network.held_bytes = network.held_bytes, network.held_bytes + own.held_bytes
        for neighbour in beside:
            neighbour.held_bytes += teacher_bytes
        self._runner = MicroBatchRunner(self.policy, recipe, notify)

    def logprobs(self, samples: Sequence[Sample]) -> Logprobs:
        return self._runner.logprobs(list(map(self.fitted, samples)))

    def fitted(self, sample: Sample) -> Sample:
        """A constraint's masks cover the policy's vocabulary, and the teacher's may be padded further."""
        size = math.ceil(self.policy.network.config.vocab_size / 8)
        turns = (
            replace(turn, allowed=turn.allowed and tuple(mask.ljust(size, b"\0") for mask in turn.allowed))
            for turn in sample.sequence.turns
        )
        return replace(sample, sequence=MergedSequence(tuple(turns)))


class ServedTeacher:
    def __init__(self, server: ScoringServer) -> None:
        self._server = server

    def logprobs(self, samples: Sequence[Sample]) -> Logprobs:
        scored = self._server.logprobs([sample.sequence for sample in samples])
        return {sample.key: torch.tensor(values) for sample, values in zip(samples, scored, strict=True)}
