"""Hands the sampler's MLP products, three quarters of a forward pass, to the learner's pass over the same tokens.

Attention is always computed again, so the gap between the two's log-probs still shows a wrong mask or position.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from steadyrl.core.episodes import Prompt
from steadyrl.model import products
from steadyrl.model.tape import Kept, Span, Tape


class Replay:
    def __init__(self, layers: nn.Module, compute_dtype: torch.dtype) -> None:
        self._layers, self._compute_dtype = layers, compute_dtype
        self._kept: dict[Prompt, Kept] = {}
        self._tape: Tape | None = None
        self._room_tokens = 0

    @contextmanager
    def recording(self, room_tokens: int) -> Iterator[None]:
        """Keep the batches sampled in this block that fit the room. `clear` must come before the weights change."""
        mlps = nn.ModuleList(part for name, part in self._layers.named_modules() if name.endswith(".mlp"))
        layers = products.linear_layers(mlps, self._compute_dtype) if room_tokens else []
        self.clear()
        try:
            with ExitStack() as hooks:
                for layer in layers:
                    hooks.enter_context(layer.register_forward_hook(self._note))
                self._room_tokens = room_tokens if layers else 0
                yield
            self._file_tape()
        finally:
            self._tape, self._room_tokens = None, 0

    def new_tape(self, row_prompts: Sequence[Prompt]) -> Tape | None:
        """For the batch that starts now, if there is room."""
        self._file_tape()
        self._tape = Tape(row_prompts, self._room_tokens) if row_prompts and self._room_tokens else None
        return self._tape

    def playing(self, spans: Sequence[Span], uses_up: bool) -> AbstractContextManager[None]:
        """For a pass over `spans`. One without gradients may run the reference, and so computes everything."""
        found: list[tuple[Kept, slice]] = []
        for span in spans:
            kept = self._kept.get(span.prompt) if torch.is_grad_enabled() else None
            if kept is None or (rows := kept.rows(span)) is None:
                return nullcontext()
            if found and found[-1][0] is kept and found[-1][1].stop == rows.start:
                rows = slice(found.pop()[1].start, rows.stop)
            found.append((kept, rows))
        layers = set.intersection(*(set(kept.outputs) for kept, _ in found))
        return products.with_known_outputs({layer: partial(_joined, layer, found, uses_up) for layer in layers})

    def use_up(self, prompt: Prompt) -> None:
        if torch.is_grad_enabled():
            self._kept.pop(prompt, None)

    def clear(self) -> None:
        self._kept = {}

    def _note(self, layer: nn.Linear, _: object, outputs: Tensor) -> None:
        if self._tape:
            self._tape.note(layer, outputs)

    def _file_tape(self) -> None:
        if self._tape and (kept := self._tape.by_prompt()):
            self._kept |= kept
            self._room_tokens -= self._tape.tokens
        self._tape = None


def _joined(layer: nn.Linear, found: Sequence[tuple[Kept, slice]], uses_up: bool) -> Tensor:
    parts = [kept.outputs[layer][rows] for kept, rows in found]
    for kept, _ in found if uses_up else ():
        kept.outputs.pop(layer, None)
    return parts[0] if uses_up and len(parts) == 1 else torch.cat(parts)
