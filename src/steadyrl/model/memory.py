"""How many sequences go through the model at once, and what happens when they do not fit."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, TypeVar

import torch

from steadyrl.core.episodes import Turn
from steadyrl.core.errors import RunError
from steadyrl.core.findings import Finding, Notify
from steadyrl.model.chains import link
from steadyrl.model.host import host_bytes
from steadyrl.model.network import Network

T = TypeVar("T")

# Larger passes than these are no faster, and only take memory.
CPU_TOKENS_PER_PASS = 1024
ACCELERATOR_TOKENS_PER_PASS = 32768
CPU_SAMPLING_ROWS = 128
ACCELERATOR_SAMPLING_ROWS = 1024


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(
        sign in str(error) for sign in ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    )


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
            # Only here, past the except block, has the traceback let go of the failed attempt's tensors.
            gc.collect()
            if torch.accelerator.is_available():
                torch.get_device_module().empty_cache()
            if size <= 1:
                raise RunError(
                    f"Out of memory with a single sequence at a time (memory.{self.key}). Set "
                    "memory.gradient_checkpointing: true, train a LoRA adapter, or lower sampling.max_new_tokens."
                )
            message = f"Out of memory with memory.{self.key} at {size}. Going on with {size // 2}, to the same result."
            self._ceiling = size = size // 2
            self._notify(Finding("out-of-memory", "note", message))


class Estimator:
    """What `auto` means. It reads the device's size and not its free memory, so that a run can be repeated exactly."""

    def __init__(self, network: Network, shares_prefix: bool) -> None:
        config, value_bytes = network.config, network.compute_dtype.itemsize
        self._on_cpu, self._shares_prefix = network.device.type == "cpu", shares_prefix
        self._spare_bytes = max(0, _total_bytes(network.device) - network.held_bytes) // 2
        self._layers, width = _size(config, "num_hidden_layers", 1), config.hidden_size
        self._layer_bytes_per_token = 10 * width * 4 + 4 * _size(config, "intermediate_size", 4 * width) * value_bytes
        heads = _size(config, "num_attention_heads", 1)
        kv_width = _size(config, "num_key_value_heads", heads) * _size(config, "head_dim", width // heads)
        self._cache_bytes_per_token = 2 * self._layers * kv_width * value_bytes
        self._logit_bytes_per_row = 4 * 4 * config.vocab_size

    def turns_per_pass(self, turns: Sequence[Turn], keeps_activations: bool) -> int:
        if not turns:
            return 1
        layers_held = self._layers if keeps_activations else 2 + self._layers // 8
        tokens = self._spare_bytes // (layers_held * self._layer_bytes_per_token)
        tokens = min(tokens, CPU_TOKENS_PER_PASS if self._on_cpu else ACCELERATOR_TOKENS_PER_PASS)
        chains = link(turns)
        prompt_tokens = max(len(chain.prompt.ids) for chain in chains)
        if self._shares_prefix:
            prompt_tokens = prompt_tokens * len({chain.prompt for chain in chains}) // len(chains)
        return max(1, int(tokens // (prompt_tokens + max(len(chain.tail) + 1 for chain in chains))))

    def sampling_rows(self, prompt_tokens: int, rows_per_prompt: int, new_tokens: int) -> int:
        tokens = new_tokens + prompt_tokens // (rows_per_prompt if self._shares_prefix else 1)
        rows = self._spare_bytes // (tokens * self._cache_bytes_per_token + self._logit_bytes_per_row)
        return max(1, min(int(rows), CPU_SAMPLING_ROWS if self._on_cpu else ACCELERATOR_SAMPLING_ROWS))


def _size(config: object, name: str, default: int) -> int:
    """A size may be missing, a list, or one that varies by layer, which some configs refuse to give."""
    with suppress(Exception):
        if isinstance(size := getattr(config, name), int) and size > 0:
            return size
    return default


def _total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return torch.mps.recommended_max_memory() if device.type == "mps" else host_bytes()
