"""The plain path: the model's own attention and cache, for models that the shared path cannot serve exactly."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from transformers import Cache

from steadyrl.core.episodes import Prompt, Turn
from steadyrl.model.chains import link
from steadyrl.model.network import Network, joined_positions
from steadyrl.model.path import Pass


class PlainPath:
    shares_prefix = False

    def __init__(self, network: Network, use_cache: bool = True) -> None:
        self._network, self._use_cache = network, use_cache

    def on(self, network: Network) -> "PlainPath":
        return PlainPath(network, self._use_cache)

    def passes(self, turns: Sequence[Turn], turns_per_pass: int) -> Iterator[Pass]:
        network, chains = self._network, link(turns)
        filler = turns[0].sampled_ids[0]  # any id but an image's
        for first in range(0, len(chains), turns_per_pass):
            part = chains[first : first + turns_per_pass]
            longest = max(len(chain.prompt.ids) + len(chain.tail) for chain in part)
            # Padding on the right needs no mask in a causal model, recurrent ones included.
            rows = [chain.prompt.ids + chain.tail for chain in part]
            rows = [row + (filler,) * (longest - len(row)) for row in rows]
            images = [chain.prompt.images + chain.tail_images for chain in part]
            ids = torch.tensor(rows, device=network.device)
            placed = {}
            if any(images):
                positions = joined_positions(list(map(network.positions, rows, images)))
                placed["position_ids"] = positions.unflatten(-1, ids.shape).to(network.device)
            shown = [image for row in images for image in row]
            hidden = network.run_layers(ids, shown, attention_mask=torch.ones_like(ids), use_cache=False, **placed)[0]
            wanted = [
                index * longest + len(chain.prompt.ids) + at for index, chain in enumerate(part) for at in chain.sources
            ]
            hidden = hidden.flatten(0, 1).index_select(0, torch.tensor(wanted, device=hidden.device))
            yield Pass([at for chain in part for at in chain.turns], hidden)

    def forget(self) -> None:
        """It keeps nothing."""

    def decoder(
        self, prompts: Sequence[Prompt], owners: Sequence[int], extended: Mapping[Prompt, Prompt] | None = None
    ) -> "PlainDecoder":
        (prompt,) = prompts
        return PlainDecoder(self._network, prompt, len(owners), self._use_cache)


class PlainDecoder:
    """The rows share one prompt, so they are never padded. Without a cache, every token recomputes its row."""

    def __init__(self, network: Network, prompt: Prompt, rows: int, use_cache: bool) -> None:
        self._network, self._use_cache = network, use_cache
        self._prompt, self._next_position = prompt, network.next_position(prompt)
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
        images = () if self._caches else self._prompt.images * len(ids)
        placed = {"position_ids": self._positions(ids.shape)} if self._prompt.images else {}
        output = self._network.run_layers(ids, images, use_cache=self._use_cache, **placed, **self._caches)
        caches = [(name, value) for name, value in output.items() if isinstance(value, Cache)]
        self._caches = dict(caches[:1]) if self._use_cache else {}
        self.hidden = output[0][:, -1]

    def _positions(self, shape: torch.Size) -> Tensor:
        """Of the last tokens of each row."""
        new = self._next_position + torch.arange(self._ids.shape[1] - len(self._prompt.ids))[None]
        parts = [new] if self._caches else [self._network.positions(self._prompt.ids, self._prompt.images), new]
        positions = joined_positions(parts)[..., None, -shape[1] :]
        return positions.expand(*positions.shape[:-2], *shape).to(self._network.device)
