"""Replays a decoding pass as a CUDA graph. Launched one by one, its small kernels leave a GPU mostly idle."""

import functools
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

Forward = Callable[[Sequence[Tensor]], Tensor]


class CudaGraphs:
    """Captures passes for one model, once a trial has shown that a replay gives what the plain pass gives."""

    def __init__(self, device: torch.device) -> None:
        self.enabled = device.type == "cuda"
        self._device, self._tried = device, False
        self._last: torch.cuda.CUDAGraph | None = None  # keeps one pool of memory alive for all captures

    @property
    def may_repeat(self) -> bool:
        """Whether the next pass to be captured will be the trial, which runs it more than once."""
        return self.enabled and not self._tried

    def release(self) -> None:
        """Give the graphs' memory back, with all else that the allocator has kept."""
        self._last = None
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def capture(self, forward: Forward, example: Sequence[Tensor]) -> Forward:
        """The result serves while the tensors that it reads keep their place."""
        if not self.enabled:
            return forward
        with torch.cuda.device(self._device):
            if self._tried:
                return self._record(forward, example)
            try:
                with self._on_side_stream(), _without_waiting():
                    expected = forward(example)
            except RuntimeError as error:
                if "synchronizing" not in str(error):
                    raise
                self.enabled = False  # the model reads values on the host, as some route their experts
                return forward
            replay = self._record(forward, example)
            self._tried, self.enabled = True, torch.allclose(replay(example), expected, rtol=1e-2, atol=1e-3)
            return replay if self.enabled else forward

    def _record(self, forward: Forward, example: Sequence[Tensor]) -> Forward:
        inputs, graph = [tensor.clone() for tensor in example], torch.cuda.CUDAGraph()
        # Not torch.cuda.graph(), which empties the allocator's cache each time.
        with self._on_side_stream(), _without_collecting():
            graph.capture_begin(self._last.pool() if self._last else None, capture_error_mode="thread_local")
            try:
                outputs = forward(inputs)
            finally:
                graph.capture_end()
        self._last = graph

        def replay(given: Sequence[Tensor]) -> Tensor:
            for tensor, values in zip(inputs, given, strict=True):
                tensor.copy_(values)
            graph.replay()
            return outputs.clone()  # the next replay writes over it

        return replay

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(_side_stream(self._device)):
                yield
        finally:
            torch.cuda.synchronize()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all models, since cuBLAS keeps a workspace for good on every stream that it has run on."""
    return torch.cuda.Stream(device)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Freeing an older graph in the middle of a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _without_waiting() -> Iterator[None]:
    """Make any operation that waits for the device raise now, since inside a capture it could not be recovered from."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)
