"""A policy whose weights, gradients and optimiser state are spread over the ranks by FSDP2."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from steadyrl.backends.distributed.process_group import ProcessGroup
from steadyrl.core.episodes import Prompt, Turn
from steadyrl.core.findings import Notify
from steadyrl.core.recipe import Recipe
from steadyrl.learning.micro_batches import Logprobs, ScoredPass, T
from steadyrl.learning.samples import Sample, make_samples
from steadyrl.learning.updater import LocalUpdater
from steadyrl.model.attention_backend import packed_groups
from steadyrl.model.checkpointing import checkpoint_layers
from steadyrl.model.memory import BatchLimit, out_of_memory_as
from steadyrl.model.parts import tower_weights
from steadyrl.model.policy import Policy
from steadyrl.model.scoring import TokenScores


class _Root(nn.Module):
    """FSDP2 gathers weights around a module's forward pass, and a pass here calls several parts of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        return work()


class ShardedPolicy:
    """Each layer is a unit, and all the rest is one more, so that text and images make the same collective calls.

    `whole` is a second model, unknown to FSDP2 and mostly without weights. They are gathered into it for a step's
    sampling, or for saving.
    """

    def __init__(self, loaded: Policy, recipe: Recipe, group: ProcessGroup) -> None:
        """`loaded` is on the host, and goes to the device a layer at a time."""
        self._group, model, dtype = group, loaded.network.model, loaded.network.compute_dtype
        empty_weights = {id(w): nn.Parameter(w.new_empty(0), w.requires_grad) for w in model.parameters()}
        twin, twin_adapter = copy.deepcopy((model, loaded.adapter), empty_weights)
        self.whole = loaded.on(twin.to(group.device), twin_adapter)
        sampling_bytes = 0 if recipe.vllm else sum(w.numel() for w in model.parameters()) * dtype.itemsize

        checkpoint_layers(model, recipe.memory)
        # Or a first layer with frozen inputs would finish its backward pass at another time than one after images.
        model.get_input_embeddings().register_forward_hook(_with_gradient)
        stacks = [part for part in loaded.network.layers.modules() if isinstance(part, nn.ModuleList)]
        layers = max(stacks, key=lambda stack: sum(w.numel() for w in stack.parameters()), default=nn.ModuleList())
        precision = MixedPrecisionPolicy(dtype, torch.promote_types(dtype, torch.float32), cast_forward_inputs=False)
        shard = partial(fully_shard, mesh=group.mesh, mp_policy=precision)
        units: list[Any] = [*map(shard, layers), shard(_Root(model), reshard_after_forward=False)]
        for unit in units:  # the token weights already make the mean over all ranks
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        self.root = units[-1]
        self.is_gathered = False  # for sampling
        self.policy = loaded.on(model, loaded.adapter)
        self.whole.network.held_bytes = self.policy.network.held_bytes + sampling_bytes

    def pairs(self, only_trained: bool) -> list[tuple[nn.Parameter, nn.Parameter]]:
        """Each shard, with its place in the whole model."""
        places = dict(self.whole.network.model.named_parameters())
        shards = self.policy.network.model.named_parameters()
        return [(shard, places[name]) for name, shard in shards if shard.requires_grad or not only_trained]

    @torch.no_grad()
    def gather_for_sampling(self) -> None:
        for shard, place in self.pairs(only_trained=False):
            place.data = self._group.whole(shard.to(self.policy.network.compute_dtype))
        self.is_gathered = True

    @torch.no_grad()
    def gather_on_leader(self, only_trained: bool, dtype: torch.dtype | None) -> None:
        """In the host's memory, one weight at a time, so the model need not fit a device."""
        self.release()
        for shard, place in self.pairs(only_trained):
            whole = self._group.whole(shard.to(dtype or shard.dtype))
            if self._group.rank == 0:
                place.data = whole.cpu()

    @torch.no_grad()
    def spread_from_leader(self, only_trained: bool) -> None:
        for shard, place in self.pairs(only_trained):
            self._group.spread(place.data if self._group.rank == 0 else None, shard)

    def release(self) -> None:
        self.is_gathered = False
        for place in self.whole.network.model.parameters():
            place.data = torch.empty(0, dtype=place.dtype, device=self._group.device)


def _with_gradient(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
    is_missing = torch.is_grad_enabled() and not embedded.requires_grad
    return embedded.requires_grad_().clone() if is_missing else embedded


class ShardedUpdater(LocalUpdater):
    """Every pass gathers every layer, so all ranks make equally many, and each pass is one call of the model."""

    def __init__(self, shards: ShardedPolicy, group: ProcessGroup, recipe: Recipe, notify: Notify) -> None:
        super().__init__(shards.policy, recipe, notify)
        self._root, self._group, network = shards.root, group, shards.policy.network
        self._trains_tower = bool(network.tower) and any(w.requires_grad for w in tower_weights(network.model))
        plain_id = 0 if network.ban is None else int(network.ban.argmax())
        (self._filler,) = make_samples(-1, [Turn(Prompt("", (plain_id,) * 2), (plain_id,), (0.0,), "length")], [0.0])

    def reference_logprobs(self, samples: Sequence[Sample]) -> Logprobs:
        self._swap_with_reference()
        logprobs = self.logprobs(samples)
        self._swap_with_reference()
        return logprobs

    @torch.no_grad()
    def _swap_with_reference(self) -> None:
        """FSDP2 holds on to each shard's memory, so the values change places and not the tensors."""
        for name, weight in self._policy.trainable().items():
            own = weight.clone()
            weight.copy_(self._reference[name])
            self._reference[name] = own

    def _within(self, limit: BatchLimit, work: Callable[[int], T], samples: int, estimate: int) -> T:
        """A rank cannot start a pass again while the others are in it, so running out of memory ends the run."""
        size = limit.size(samples, estimate)
        fix = f"Set it to {size // 2}" if size > 1 else "Set memory.gradient_checkpointing: true, or add devices"
        with out_of_memory_as(f"with memory.{limit.key} at {size}. {fix}, and add --resume"):
            result = work(size)
        self._root.reshard()
        return result

    def _running(self) -> AbstractContextManager[None]:
        return nullcontext()  # FSDP2 takes each gradient as autograd hands it over

    def _scored(self, samples: Sequence[Sample], per_pass: int, with_entropy: bool) -> Iterator[ScoredPass]:
        parts = []  # of whole groups where they fit, since a group that is cut computes its prompt again
        for groups in packed_groups([sample.sequence for sample in samples], per_pass):
            packed = [samples[index] for group in groups.values() for index in group]
            parts += [packed[first : first + per_pass] for first in range(0, len(packed), per_pass)]
        fillers = self._group.largest(len(parts)) - len(parts)
        for part in parts:
            yield self._one_pass(part, with_entropy)
        for _ in range(fillers):
            _, scores = self._one_pass([self._filler], with_entropy=False)
            if torch.is_grad_enabled():
                (0 * scores.logprobs.sum()).backward()

    def _one_pass(self, samples: Sequence[Sample], with_entropy: bool) -> ScoredPass:
        done: list[ScoredPass] = []

        def work() -> tuple[Tensor, Tensor]:
            ((part, scores),) = LocalUpdater._scored(self, samples, len(samples), with_entropy)
            done.append((part, scores))
            # Ranks must add up the same gradients, so the tower gets one from a pass without images too.
            tower = tower_weights(self._policy.network.model) if self._trains_tower else ()
            return scores.logprobs + 0 * sum(w.flatten()[0] for w in tower if w.requires_grad), scores.entropy

        logprobs, entropy = self._root(work)
        ((part, scores),) = done
        return part, TokenScores(logprobs, entropy, scores.rerouted)
