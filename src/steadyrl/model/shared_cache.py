"""Attention while sampling: each row sees one shared copy of its prompt, then its own tokens."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from steadyrl.model.attention import KeysAndValues, Rules, attention_logits

_FIRST_CAPACITY_TOKENS = 128
_flash = torch._scaled_dot_product_flash_attention_for_cpu  # the public function does not return the log-sum


class SharedCache:
    """Prompts are padded on the left and all rows advance together, so a column's age is the same in every row."""

    def __init__(
        self,
        prompts: KeysAndValues,
        prompt_lengths: Sequence[int],
        next_positions: Sequence[int],
        owners: Sequence[int],
    ) -> None:
        """`prompts` holds [prompts, kv heads, longest, width]; `owners` gives each row's prompt."""
        self._prompts = prompts
        self._prompt_lengths, self._owners = list(prompt_lengths), list(owners)
        self._next_positions = [next_positions[owner] for owner in owners]  # by row
        first_key = next(iter(prompts.values()))[0]
        self._device, self._dtype, self._longest = first_key.device, first_key.dtype, first_key.shape[2]
        self._own: KeysAndValues = {}
        self._own_tokens = self._capacity = self._span = 0
        self._at = torch.zeros(1, dtype=torch.long, device=self._device)  # the column being written
        self._masks: dict[int | None, Tensor] = {}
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
        self._row_prompt_lengths = torch.tensor([[self._prompt_lengths[o]] for o in self._owners], device=self._device)
        self._row_positions = torch.tensor(self._next_positions, device=self._device)[:, None]
        is_padding = torch.arange(-self._longest, 0) < -torch.tensor(self._prompt_lengths)[:, None, None, None]
        self._padding = torch.where(is_padding, -torch.inf, 0).to(self._dtype)

    def keep(self, rows: Sequence[int]) -> None:
        """Continue with these rows, in this order. Only the rows that change place are copied."""
        if moves := [(to, source) for to, source in enumerate(rows) if to != source]:
            to, source = torch.tensor(moves, device=self._device).unbind(1)
            for cache in (cache for pair in self._own.values() for cache in pair):
                cache[to, :, : self._own_tokens] = cache[source, :, : self._own_tokens]
        self._owners = [self._owners[row] for row in rows]
        self._next_positions = [self._next_positions[row] for row in rows]
        live = sorted(set(self._owners))
        if 2 * len(live) <= len(self._prompt_lengths):  # worth a copy of the prompts that remain
            for layer, (key, value) in self._prompts.items():
                self._prompts[layer] = key[live], value[live]
            self._prompt_lengths = [self._prompt_lengths[owner] for owner in live]
            renumbered = {owner: index for index, owner in enumerate(live)}
            self._owners = [renumbered[owner] for owner in self._owners]
        self._arrange()

    def make_room(self, steady_shapes: bool) -> tuple[int, int]:
        """Prepare for one more token in each row, and return the rows and columns that attention will cover.

        With `steady_shapes` it also covers unwritten columns, masked, so that one captured graph serves many tokens.
        """
        rows, used = len(self._owners), self._own_tokens
        if used == self._capacity:
            self._capacity = max(_FIRST_CAPACITY_TOKENS, used + used // 2)
            for layer, pair in self._prompts.items():
                key, value = (like.new_zeros(rows, like.shape[1], self._capacity, like.shape[3]) for like in pair)
                for new, old in zip((key, value), self._own.get(layer, ()), strict=False):
                    new[:, :, :used] = old[:rows]
                self._own[layer] = key, value
        self._at.fill_(used)
        self._own_tokens += 1
        self._span = self._capacity if steady_shapes else self._own_tokens
        return rows, self._span

    def begin_pass(self) -> Tensor:
        """The new tokens' positions, [rows, 1]. From here on nothing reads a value that lives on the host."""
        self._masks.clear()
        return self._row_positions + self._at

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rules: Rules) -> Tensor:
        rows, heads, _, width = query.shape
        query = query.reshape(rows, key.shape[1], -1, width)  # [rows, kv heads, heads per kv head, width]
        prompt_key, prompt_value = self._prompts[layer]
        own_key, own_value = (
            cache[:rows, :, : self._span].index_copy_(2, self._at, new)
            for cache, new in zip(self._own[layer], (key, value), strict=True)
        )
        if query.is_cpu and self._is_plain(rules, query, value):
            return self._fused(query, self._prompts[layer], (own_key, own_value), rules.scale).reshape(
                rows, 1, heads, -1
            )
        prompt_logits = self._to_rows(attention_logits(self._to_grid(query), prompt_key, rules))
        logits = torch.cat([prompt_logits, attention_logits(query, own_key, rules)], dim=-1)
        logits.masked_fill_(self._hidden_columns(rules.window_tokens), -torch.inf)
        if rules.sinks is not None:
            logits = torch.cat([logits, rules.sinks.view(1, *query.shape[1:3], 1).expand(rows, -1, -1, -1)], dim=-1)
        weights = logits.softmax(dim=-1).to(value.dtype)
        output = self._to_rows(self._to_grid(weights[..., : self._longest]) @ prompt_value)
        output = output + weights[..., self._longest : self._longest + self._span] @ own_value
        return torch.reshape(output, (rows, 1, heads, -1))

    def _is_plain(self, rules: Rules, query: Tensor, value: Tensor) -> bool:
        sees_all = self._span == self._own_tokens and (rules.window_tokens or math.inf) >= self._longest + self._span
        is_exact = query.dtype.itemsize >= 4 and query.shape[-1] == value.shape[-1]
        return sees_all and is_exact and rules.soft_cap is None and rules.sinks is None

    def _fused(self, query: Tensor, prompt: tuple[Tensor, Tensor], own: tuple[Tensor, Tensor], scale: float) -> Tensor:
        """One kernel for each part, weighted by its share of the softmax. Small operations are what a CPU waits for."""
        of_prompt, prompt_mass = _flash(self._to_grid(query), *prompt, attn_mask=self._padding, scale=scale)
        of_own, own_mass = _flash(query, *own, scale=scale)
        share = self._to_rows(prompt_mass).sub_(own_mass).sigmoid_()
        return of_own.lerp_(self._to_rows(of_prompt), share.unsqueeze(-1))

    def _hidden_columns(self, window_tokens: int | None) -> Tensor:
        """[rows, 1, 1, columns]: padding, columns not yet written, and whatever has left the window."""
        if window_tokens not in self._masks:
            columns = torch.arange(-self._longest, self._span, device=self._device)
            hidden = (columns < -self._row_prompt_lengths) | (columns > self._at)
            if window_tokens is not None:
                hidden |= columns <= self._at - window_tokens
            self._masks[window_tokens] = hidden[:, None, None]
        return self._masks[window_tokens]

    def _to_grid(self, tensor: Tensor) -> Tensor:
        """[rows, kv heads, n, last] to [prompts, kv heads, rows per prompt * n, last]."""
        prompts = len(self._prompt_lengths)
        if self._slots is not None:
            tensor = tensor.new_zeros(prompts * self._width, *tensor.shape[1:]).index_copy_(0, self._slots, tensor)
        return torch.unflatten(tensor, 0, (prompts, self._width)).transpose(1, 2).flatten(2, 3)

    def _to_rows(self, tensor: Tensor) -> Tensor:
        tensor = tensor.unflatten(2, (self._width, -1)).transpose(1, 2).flatten(0, 1)
        return tensor if self._slots is None else tensor.index_select(0, self._slots)
