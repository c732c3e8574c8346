"""How many sequences go through the model at once, and what happens when they do not fit."""

import gc
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, TypeVar

import torch

from steadyrl.core.errors import RunError
from steadyrl.core.findings import Finding, Notify
from steadyrl.model.cpu.host import host_bytes
from steadyrl.model.merged_sequence import MergedSequence
from steadyrl.model.policy import Policy

T = TypeVar("T")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # oneDNN says no more than that it "could not create a primitive".
    signs = "out of memory|can't allocate memory|ALLOC_FAILED|bad_alloc|could not (create|execute) a primitive$"
    return isinstance(error, RuntimeError) and re.search(signs, str(error), re.MULTILINE) is not None


@contextmanager
def out_of_memory_as(where_and_fix: str) -> Iterator[None]:
    """For work that cannot be tried again with less."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"Out of memory {where_and_fix}.") from None


def halve_after_out_of_memory(key: str, size: int, notify: Notify) -> int:
    """Call it after the except block, when the traceback has let go of the failed attempt's tensors."""
    gc.collect()
    if torch.accelerator.is_available():
        torch.get_device_module().empty_cache()
    if size <= 1:
        first_fix = "Shorten the prompts" if key == "sampling_batch" else "Set memory.gradient_checkpointing: true"
        raise RunError(
            f"Out of memory with a single sequence at a time (memory.{key}). {first_fix}, train a LoRA adapter, or "
            "lower sampling.max_new_tokens."
        )
    message = f"Out of memory with memory.{key} at {size}. Going on with {size // 2}, to the same result."
    notify(Finding("out-of-memory", "note", message))
    return size // 2


class BatchLimit:
    """One of the recipe's `memory` sizes. It halves for the rest of the run whenever memory runs out."""

    def __init__(self, key: str, setting: int | Literal["auto"], notify: Notify) -> None:
        self.key, self._setting, self._notify = key, setting, notify
        self._ceiling: int | None = None

    def size(self, rows: int, estimate: int) -> int:
        return min(rows, estimate if self._setting == "auto" else self._setting, self._ceiling or rows)

    def run(self, work: Callable[[int], T], rows: int, estimate: int) -> T:
        """Call `work` with a number of sequences to take at once. It must be safe to call again from the start."""
        size = self.size(rows, estimate)
        while True:
            try:
                return work(size)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._ceiling = size = halve_after_out_of_memory(self.key, size, self._notify)


class Estimator:
    """What `auto` means. It reads the device's size and not its free memory, so that a run can be repeated exactly."""

    def __init__(self, policy: Policy) -> None:
        network = policy.network
        self._shape, self._value_bytes = network.shape, network.compute_dtype.itemsize
        self._kind, self._shares_prefix = network.device_kind, policy.shares_prefix
        self._spare_bytes = max(0, device_bytes(network.device) - network.held_bytes) // 2

    def sequences_per_pass(self, sequences: Sequence[MergedSequence], keeps_activations: bool) -> int:
        if not sequences:
            return 1
        tokens = self._shape.tokens_per_pass(self._spare_bytes, self._value_bytes, keeps_activations, self._kind)
        prompt_tokens = max(len(sequence.prompt.ids) for sequence in sequences)
        if self._shares_prefix:
            prompt_tokens = prompt_tokens * len({sequence.prompt for sequence in sequences}) // len(sequences)
        return max(1, tokens // (prompt_tokens + max(len(sequence.suffix_ids) + 1 for sequence in sequences)))

    def sampling_rows(self) -> int:
        return self._shape.sampling_rows(self._spare_bytes, self._kind)

    def kv_cache_tokens(self) -> int:
        return self._shape.kv_cache_tokens(self._spare_bytes, self._value_bytes)


def device_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return torch.mps.recommended_max_memory() if device.type == "mps" else host_bytes()
