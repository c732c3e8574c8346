"""Notes which experts a mixture's routers choose, and can make them use the sampler's choices instead."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def routers_in(model: nn.Module) -> list[nn.Module]:
    in_use = (part for name, part in model.named_modules() if "original_module" not in name)  # peft runs its copy
    return [part for part in in_use if type(part).__name__.endswith("Router")]


@dataclass(frozen=True)
class Routers:
    numbers: dict[nn.Module, int]
    experts: int


class Routing:
    """Of one pass. Choices are [tokens, routers, experts per token]."""

    def __init__(self, routers: Routers, replayed: Tensor | None = None) -> None:
        self._routers, self._replayed = routers, replayed
        self._chosen: dict[int, Tensor] = {}

    def run(self, router: nn.Module, stock_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        number = self._routers.numbers[router]
        with _TopK(self._routers.experts, None if self._replayed is None else self._replayed[:, number]) as top_k:
            output = stock_forward(*args, **kwargs)
        if top_k.chosen is not None:
            self._chosen[number] = top_k.chosen
        return output

    @property
    def chosen(self) -> Tensor | None:
        """By the routers themselves. None unless each of them chose by top-k."""
        if len(self._chosen) < len(self._routers.numbers):
            return None
        return torch.stack([self._chosen[number] for number in sorted(self._chosen)], dim=1)


def rerouted_shares(chosen: Tensor, sampled: Tensor) -> Tensor:
    """For each token, the share of routers that chose another set of experts."""
    return (chosen.sort().values != sampled.sort().values).any(dim=-1).float().mean(dim=-1)


class _TopK(TorchFunctionMode):
    """Routers weigh their experts in many ways, but all pick them with one top-k over the experts' scores.

    Replacing only that leaves the weights to the router's own formula, so the router still learns.
    """

    def __init__(self, experts: int, replayed: Tensor | None) -> None:
        super().__init__()
        self._experts, self._replayed = experts, replayed
        self._unmasked: dict[Tensor, Tensor] = {}
        self.chosen: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.masked_fill:  # DeepSeek-V2 zeroes the scores of the groups that it did not choose itself
            self._unmasked[result] = args[0]
        if func not in (torch.topk, Tensor.topk) or args[0].shape[1:] != (self._experts,):
            return result
        self.chosen = result.indices
        if self._replayed is None:
            return result
        scores = self._unmasked.get(args[0], args[0])
        return torch.return_types.topk((scores.gather(1, self._replayed), self._replayed))
