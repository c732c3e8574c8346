"""The plain path: the model's own attention, for models that cannot share a prefix exactly."""

from collections.abc import Iterator, Sequence

import torch

from steadyrl.model.attention_backend import ForwardPass
from steadyrl.model.merged_sequence import MergedSequence
from steadyrl.model.network import Network, joined_positions, select_rows


class PlainBackend:
    shares_prefix = False

    def passes(self, network: Network, sequences: Sequence[MergedSequence], per_pass: int) -> Iterator[ForwardPass]:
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
