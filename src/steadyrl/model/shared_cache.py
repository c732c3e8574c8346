"""Attention while sampling: each row sees one shared copy of its prompt, then its own tokens."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from steadyrl.model.attention import KeysAndValues, Rules, attention_logits

_FIRST_CAPACITY_TOKENS = 64


class SharedCache:
    """Prompts are padded on the left and all rows advance together, so one slice serves as every row's window."""

    def __init__(self, prompts: KeysAndValues, prompt_lengths: Sequence[int], owners: Sequence[int]) -> None:
        """`prompts` holds [prompts, kv heads, longest, width]; `owners` gives each row's prompt."""
        self.own_tokens = 0
        self._prompts = prompts
        self._own: KeysAndValues = {}
        self._prompt_lengths, self._owners = list(prompt_lengths), list(owners)
        self._device = next(iter(prompts.values()))[0].device
        self._arrange()

    def _arrange(self) -> None:
        """Give each row a slot in a [prompts, rows per prompt] grid, so that one product serves all prompts."""
        self._width = max(Counter(self._owners).values())
        filled = [0] * len(self._prompt_lengths)
        slots = []
        for owner in self._owners:
            slots.append(owner * self._width + filled[owner])
            filled[owner] += 1
        in_order = slots == list(range(len(filled) * self._width))
        self._slots = None if in_order else torch.tensor(slots, device=self._device)
        longest = next(iter(self._prompts.values()))[0].shape[2]
        starts = longest - torch.tensor(self._prompt_lengths, device=self._device)
        padding = torch.arange(longest, device=self._device) < starts[:, None, None, None]
        self._padding = padding if min(self._prompt_lengths) < longest else None

    def keep(self, rows: Sequence[int]) -> None:
        """Continue with these rows, in this order. Only the rows that change place are copied."""
        if moves := [(to, source) for to, source in enumerate(rows) if to != source]:
            to, source = torch.tensor(moves, device=self._device).unbind(1)
            for cache in (cache for pair in self._own.values() for cache in pair):
                cache[to, :, : self.own_tokens] = cache[source, :, : self.own_tokens]
        self._owners = [self._owners[row] for row in rows]
        live = sorted(set(self._owners))
        if 2 * len(live) <= len(self._prompt_lengths):  # worth a copy of the prompts that remain
            for layer, (key, value) in self._prompts.items():
                self._prompts[layer] = key[live], value[live]
            self._prompt_lengths = [self._prompt_lengths[owner] for owner in live]
            renumbered = {owner: index for index, owner in enumerate(live)}
            self._owners = [renumbered[owner] for owner in self._owners]
        self._arrange()

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
        rows, heads, _, width = query.shape
        query = query.reshape(rows, key.shape[1], -1, width)  # [rows, kv heads, heads per kv head, width]
        own_key, own_value = self._append(layer, key, value)
        prompt_key, prompt_value = self._prompts[layer]
        padding = self._padding
        if rules.window_tokens is not None:
            own_key, own_value = own_key[:, :, -rules.window_tokens :], own_value[:, :, -rules.window_tokens :]
            start = max(0, prompt_key.shape[2] - (rules.window_tokens - own_key.shape[2]))
            prompt_key, prompt_value = prompt_key[:, :, start:], prompt_value[:, :, start:]
            padding = None if padding is None else padding[..., start:]

        prompt_logits = attention_logits(self._to_grid(query), prompt_key, rules)
        if padding is not None:
            prompt_logits.masked_fill_(padding, -torch.inf)
        logits = [self._to_rows(prompt_logits), attention_logits(query, own_key, rules)]
        if rules.sinks is not None:
            logits.append(rules.sinks.view(1, *query.shape[1:3], 1).expand(rows, -1, -1, -1))
        weights = torch.cat(logits, dim=-1).softmax(dim=-1).to(value.dtype).split([x.shape[-1] for x in logits], -1)
        output = self._to_rows(self._to_grid(weights[0]) @ prompt_value) + weights[1] @ own_value
        return torch.reshape(output, (rows, 1, heads, -1))

    def _append(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        rows, at = key.shape[0], self.own_tokens
        if layer not in self._own or self._own[layer][0].shape[2] == at:
            capacity = max(_FIRST_CAPACITY_TOKENS, at + at // 2)
            grown = [new.new_empty(rows, new.shape[1], capacity, new.shape[3]) for new in (key, value)]
            for cache, old in zip(grown, self._own.get(layer, ()), strict=False):
                cache[:, :, :at] = old[:rows]
            self._own[layer] = grown[0], grown[1]
        keys, values = (cache[:rows, :, : at + 1] for cache in self._own[layer])
        keys[:, :, at:], values[:, :, at:] = key, value
        return keys, values

    def _to_grid(self, tensor: Tensor) -> Tensor:
        """[rows, kv heads, n, last] to [prompts, kv heads, rows per prompt * n, last]."""
        prompts = len(self._prompt_lengths)
        if self._slots is not None:
            tensor = tensor.new_zeros(prompts * self._width, *tensor.shape[1:]).index_copy_(0, self._slots, tensor)
        return torch.unflatten(tensor, 0, (prompts, self._width)).transpose(1, 2).flatten(2, 3)

    def _to_rows(self, tensor: Tensor) -> Tensor:
        tensor = tensor.unflatten(2, (self._width, -1)).transpose(1, 2).flatten(0, 1)
        return tensor if self._slots is None else tensor.index_select(0, self._slots)
