"""A run of tokens in the learner's packed row: a shared prefix, a prompt or a completion."""

from dataclasses import dataclass

from torch import Tensor, nn

from steadyrl.core.episodes import Routes, TokenIds
from steadyrl.core.images import ImageRef

# What a prompt leaves behind: each attention layer's keys and values, and each mixer's recurrent state.
LayerStates = dict[nn.Module, tuple[Tensor, ...]]


@dataclass(frozen=True, eq=False)
class Segment:
    ids: TokenIds
    images: tuple[ImageRef, ...] = ()
    first_position: int = 0
    after: "Segment | LayerStates | None" = None  # what it continues: a segment of this pass, or an earlier pass's
    routes: "Routes | None" = None
