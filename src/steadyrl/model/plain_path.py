"""The plain path: the model's own attention and cache, for models that the shared path cannot serve exactly."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from transformers import Cache

from steadyrl.core.episodes import Prompt, Turn
from steadyrl.model.network import Network
from steadyrl.model.path import Pass


class PlainPath:
    shares_prefix = False

    def __init__(self, network: Network, use_cache: bool = True) -> None:
        self._network, self._use_cache = network, use_cache

    def passes(self, turns: Sequence[Turn], turns_per_pass: int) -> Iterator[Pass]:
        for first in range(0, len(turns), turns_per_pass):
            part = turns[first : first + turns_per_pass]
            rows = [turn.prompt.ids + turn.sampled_ids[:-1] for turn in part]
            longest = max(map(len, rows))
            # Padding on the right needs no mask in a causal model, recurrent ones included.
            ids = torch.tensor([row + row[-1:] * (longest - len(row)) for row in rows], device=self._network.device)
            hidden = self._network.run_layers(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)[0]
            wanted = [
                index * longest + at
                for index, (turn, row) in enumerate(zip(part, rows, strict=True))
                for at in range(len(turn.prompt.ids) - 1, len(row))
            ]
            hidden = hidden.flatten(0, 1).index_select(0, torch.tensor(wanted, device=hidden.device))
            yield Pass(list(range(first, first + len(part))), hidden)

    def decoder(self, prompts: Sequence[Prompt], owners: Sequence[int]) -> "PlainDecoder":
        (prompt,) = prompts
        return PlainDecoder(self._network, prompt, len(owners), self._use_cache)


class PlainDecoder:
    """The rows share one prompt, so they are never padded. Without a cache, every token recomputes its row."""

    def __init__(self, network: Network, prompt: Prompt, rows: int, use_cache: bool) -> None:
        self._network, self._use_cache = network, use_cache
        self._ids = torch.empty(1, 0, dtype=torch.long, device=network.device)
        self._caches: dict[str, Cache] = {}  # under the name by which this model returns and takes it
        self._extend(torch.tensor([prompt.ids], device=network.device))
        self.keep([0] * rows)

    def keep(self, rows: Sequence[int]) -> None:
        index = torch.tensor(rows, device=self._network.device)
        self._ids = self._ids[index]
        self.hidden: Tensor = self.hidden[index]
        for cache in self._caches.values():
            cache.reorder_cache(index)  # type: ignore[arg-type]

    def advance(self, tokens: Tensor) -> None:
        self._extend(tokens[:, None])

    def _extend(self, new_ids: Tensor) -> None:
        self._ids = torch.cat([self._ids, new_ids], dim=1)
        ids = new_ids if self._caches else self._ids
        output = self._network.run_layers(input_ids=ids, use_cache=self._use_cache, **self._caches)
        caches = [(name, value) for name, value in output.items() if isinstance(value, Cache)]
        self._caches = dict(caches[:1]) if self._use_cache else {}
        self.hidden = output[0][:, -1]
