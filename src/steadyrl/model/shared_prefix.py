"""The fast path: a prompt is computed once, however many completions follow it and however they are batched."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from steadyrl.core.episodes import Prompt
from steadyrl.model.attention import at_least_float32
from steadyrl.model.attention_backend import ForwardPass
from steadyrl.model.merged_sequence import MergedSequence
from steadyrl.model.network import Network, select_rows
from steadyrl.model.packing import PackedRow

Siblings = dict[int, MergedSequence]  # sequences with one prompt, by their index


class SharedPrefixBackend:
    shares_prefix = True

    def passes(self, network: Network, sequences: Sequence[MergedSequence], per_pass: int) -> Iterator[ForwardPass]:
        groups: dict[Prompt, Siblings] = {}
        for index, sequence in enumerate(sequences):
            groups.setdefault(sequence.prompt, {})[index] = sequence
        packed: dict[Prompt, Siblings] = {}
        for prompt, group in groups.items():
            if len(group) > per_pass:
                yield from _split_group(network, prompt, group, per_pass)
                continue
            if sum(map(len, packed.values())) + len(group) > per_pass:
                yield _whole_groups(network, packed)
                packed = {}
            packed[prompt] = group
        if packed:
            yield _whole_groups(network, packed)


def _whole_groups(network: Network, groups: dict[Prompt, Siblings]) -> ForwardPass:
    row = PackedRow(network)
    wanted = []
    for segment, group in zip(row.add_prompts(list(groups)), groups.values(), strict=True):
        wanted += row.add_suffixes(list(group.values()), segment)
    hidden, _ = row.run()
    return ForwardPass([index for group in groups.values() for index in group], select_rows(hidden, wanted))


def _split_group(network: Network, prompt: Prompt, group: Siblings, per_pass: int) -> Iterator[ForwardPass]:
    """Run the prompt alone, collect each pass's gradient at its keys and values, and send the sum back once."""
    row = PackedRow(network)
    (segment,) = row.add_prompts([prompt])
    prompt_hidden, recorded = row.run(record=segment)
    leaves: list[tuple[Tensor, Tensor]] = []

    def as_leaf(tensor: Tensor) -> Tensor:
        leaf = at_least_float32(tensor.detach()).requires_grad_(tensor.requires_grad)
        leaves.append((tensor, leaf))
        return leaf

    prompt_kv = {layer: (as_leaf(key), as_leaf(value)) for layer, (key, value) in recorded.items()}
    last_hidden = as_leaf(prompt_hidden[-1:])

    def run(indices: list[int]) -> ForwardPass:
        suffixes = PackedRow(network)
        wanted = [place + 1 for place in suffixes.add_suffixes([group[index] for index in indices], prompt_kv)]
        parts = [last_hidden.to(prompt_hidden.dtype)]
        if suffixes.tokens:
            parts.append(suffixes.run()[0])
        return ForwardPass(indices, select_rows(torch.cat(parts), wanted))

    passes = math.ceil(len(group) / per_pass)
    yield from (run(list(group)[first::passes]) for first in range(passes))
    reached = [(tensor, leaf.grad.to(tensor.dtype)) for tensor, leaf in leaves if leaf.grad is not None]
    if reached:
        torch.autograd.backward([tensor for tensor, _ in reached], [gradient for _, gradient in reached])
