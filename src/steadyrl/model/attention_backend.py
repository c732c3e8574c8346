"""How the learner runs whole sequences through a model's layers: with a shared prefix, or on the plain path."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from steadyrl.core.episodes import Prompt
from steadyrl.model.merged_sequence import MergedSequence
from steadyrl.model.network import Network, joined_positions, select_rows
from steadyrl.model.packing import PackedRow, RowOutput
from steadyrl.model.precision import at_least_float32

Siblings = dict[int, MergedSequence]  # sequences with one prompt, by their index


@dataclass(frozen=True)
class ForwardPass:
    indices: list[int]  # of the sequences that it ran
    hidden: Tensor  # [their sampled tokens, width]: the state from which each of those tokens is predicted
    rerouted: Tensor | None = None  # for each of those states, as in RowOutput


def plain_passes(network: Network, sequences: Sequence[MergedSequence], per_pass: int) -> Iterator[ForwardPass]:
    """On the model's own attention, for models that cannot share a prefix exactly."""
    padding_id = sequences[0].ids[-1]  # any id but an image's
    for first in range(0, len(sequences), per_pass):
        part = sequences[first : first + per_pass]
        rows = [sequence.ids[:-1] for sequence in part]
        longest = max(map(len, rows))
        # Padding on the right needs no mask in a causal model, recurrent ones included.
        rows = [row + (padding_id,) * (longest - len(row)) for row in rows]
        images = [sequence.turns[-1].prompt.images for sequence in part]
        ids = torch.tensor(rows, device=network.device)
        inputs = {"attention_mask": torch.ones_like(ids)}
        if any(images):
            positions = joined_positions(list(map(network.positions, rows, images)))
            inputs["position_ids"] = positions.unflatten(-1, ids.shape).to(network.device)
        hidden = network.run_layers(ids, [image for row in images for image in row], use_cache=False, **inputs)[0]
        wanted = [
            row * longest + len(sequence.prompt.ids) + offset
            for row, sequence in enumerate(part)
            for offset in sequence.predicting_offsets
        ]
        yield ForwardPass(list(range(first, first + len(part))), select_rows(hidden.flatten(0, 1), wanted))


def shared_prefix_passes(network: Network, sequences: Sequence[MergedSequence], per_pass: int) -> Iterator[ForwardPass]:
    """The fast path: a prompt is computed once, however many completions follow it and however they are batched."""
    for groups in packed_groups(sequences, per_pass):
        if sum(map(len, groups.values())) > per_pass:
            yield from _split_group(network, groups.popitem()[1], per_pass)
        else:
            yield _whole_groups(network, groups)


def packed_groups(sequences: Sequence[MergedSequence], per_pass: int) -> list[dict[Prompt, Siblings]]:
    """As many whole groups together as a pass takes. One that is too large for a pass stands alone."""
    groups: dict[Prompt, Siblings] = {}
    for index, sequence in enumerate(sequences):
        groups.setdefault(sequence.prompt, {})[index] = sequence
    packs: list[dict[Prompt, Siblings]] = []
    for prompt, group in groups.items():
        if not packs or sum(map(len, packs[-1].values())) + len(group) > per_pass:
            packs.append({})
        packs[-1][prompt] = group
    return packs


def _whole_groups(network: Network, groups: dict[Prompt, Siblings]) -> ForwardPass:
    row = PackedRow(network)
    wanted = []
    prompts = row.add_prompts([next(iter(group.values())) for group in groups.values()])
    for segment, group in zip(prompts, groups.values(), strict=True):
        wanted += row.add_suffixes(list(group.values()), segment)
    return _selected([index for group in groups.values() for index in group], [row.run()], wanted)


def _selected(indices: list[int], outputs: Sequence[RowOutput], wanted: list[int]) -> ForwardPass:
    hidden = outputs[0].hidden if len(outputs) == 1 else torch.cat([output.hidden for output in outputs])
    shares = [output.rerouted for output in outputs if output.rerouted is not None]
    rerouted = select_rows(torch.cat(shares), wanted) if len(shares) == len(outputs) else None
    return ForwardPass(indices, select_rows(hidden, wanted), rerouted)


def _split_group(network: Network, group: Siblings, per_pass: int) -> Iterator[ForwardPass]:
    """Run the prompt alone, collect each pass's gradient at the states that it left, and send the sum back once."""
    row = PackedRow(network)
    (segment,) = row.add_prompts([next(iter(group.values()))])
    prompt = row.run(record=segment)
    leaves: list[tuple[Tensor, Tensor]] = []

    def as_leaf(tensor: Tensor) -> Tensor:
        leaf = at_least_float32(tensor.detach()).requires_grad_(tensor.requires_grad)
        leaves.append((tensor, leaf))
        return leaf

    states = {layer: tuple(map(as_leaf, tensors)) for layer, tensors in prompt.recorded.items()}
    last_hidden = as_leaf(prompt.hidden[-1:])
    last_rerouted = None if prompt.rerouted is None else prompt.rerouted[-1:]

    def run(indices: list[int]) -> ForwardPass:
        suffixes = PackedRow(network)
        wanted = [place + 1 for place in suffixes.add_suffixes([group[index] for index in indices], states)]
        outputs = [RowOutput(last_hidden.to(prompt.hidden.dtype), {}, last_rerouted)]
        if suffixes.tokens:
            outputs.append(suffixes.run())
        return _selected(indices, outputs, wanted)

    passes = math.ceil(len(group) / per_pass)
    yield from (run(list(group)[first::passes]) for first in range(passes))
    reached = [(tensor, leaf.grad.to(tensor.dtype)) for tensor, leaf in leaves if leaf.grad is not None]
    if reached:
        torch.autograd.backward([tensor for tensor, _ in reached], [gradient for _, gradient in reached])
