"""Lays an update's rollouts out as TRL's loss takes them: one row for each turn, with the images that it saw."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steadyrl.core.episodes import Turn
from steadyrl.learning.samples import RolloutSamples
from steadyrl.model.network import Network
from steadyrl.model.scoring import unpacked

_BY_TOKEN_COUNT = ("dapo", "cispo", "vespo")  # these divide by the update's tokens, which they are told
_BY_ROW_MEAN = ("grpo", "sapo")


@dataclass(frozen=True)
class TurnRow:
    key: tuple[int, int]  # its rollout in the step, and its turn in that rollout
    turn: Turn
    advantages: tuple[float, ...]
    episode_share: float  # of its episode's sampled tokens


@dataclass(frozen=True)
class TrlPass:
    rows: tuple[TurnRow, ...]
    # TRL takes each row for a whole rollout, and each pass for a full micro-batch. Where that is so, this is 1.
    loss_scale: float

    @property
    def tokens(self) -> int:
        return sum(len(row.turn.sampled_ids) for row in self.rows)


def micro_batches(rollouts: Sequence[RolloutSamples], config: Any) -> list[list[TrlPass]]:
    """As many as TRL accumulates, cut between rollouts. Each takes as many passes as its turns need."""
    counted = [_rows(samples) for samples in rollouts if samples]
    parts, size = config.gradient_accumulation_steps, config.per_device_train_batch_size

    def share(row: TurnRow) -> float:
        return row.episode_share if config.loss_type in _BY_ROW_MEAN else 1.0

    def passes(rows: list[TurnRow]) -> Iterator[TrlPass]:
        for (weight, _), run in groupby(rows, key=lambda row: (share(row), bool(row.turn.prompt.images))):
            alike = tuple(run)
            for part in (alike[first : first + size] for first in range(0, len(alike), size)):
                scale = weight * len(part) * parts / len(counted)
                yield TrlPass(part, 1.0 if config.loss_type in _BY_TOKEN_COUNT else scale)

    cuts = (counted[len(counted) * part // parts : len(counted) * (part + 1) // parts] for part in range(parts))
    return [list(passes([row for rows in cut for row in rows])) for cut in cuts]


def _rows(samples: RolloutSamples) -> list[TurnRow]:
    turns = [turn for sample in samples for turn in sample.sequence.turns]
    advantages = [advantage for sample in samples for advantage in sample.advantages]
    rows, start = [], 0
    for number, turn in enumerate(turns):
        own = tuple(advantages[start : start + len(turn.sampled_ids)])
        rows.append(TurnRow((samples[0].key[0], number), turn, own, len(own) / len(advantages)))
        start += len(own)
    return rows


def trl_inputs(one: TrlPass, network: Network, pad_id: int) -> dict[str, Any]:
    """Built from the sampler's ids and images, never from text."""
    turns = [row.turn for row in one.rows]
    advantages = [torch.tensor(row.advantages, dtype=torch.float32, device=network.device) for row in one.rows]
    inputs: dict[str, Any] = {"advantages": pad_sequence(advantages, batch_first=True)}
    for name, side in (("prompt", "left"), ("completion", "right")):
        rows = [torch.tensor(t.prompt.ids if side == "left" else t.sampled_ids, device=network.device) for t in turns]
        inputs[f"{name}_ids"] = pad_sequence(rows, True, pad_id, side)
        inputs[f"{name}_mask"] = pad_sequence(list(map(torch.ones_like, rows)), True, 0, side)
    if network.tower:
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
        inputs |= network.tower.stock_inputs(ids, [turn.prompt for turn in turns])
        inputs["num_images"] = [len(turn.prompt.images) for turn in turns]
    if turns[0].allowed:
        inputs["sampling_mask"] = _allowed_ids(turns, inputs["completion_ids"].shape[1], network)
    return inputs


def _allowed_ids(turns: Sequence[Turn], width: int, network: Network) -> Tensor:
    """[rows, width, most allowed], filled up with -1."""
    rows = [turn.allowed or () for turn in turns]
    masks = [mask for row in rows for mask in row + row[-1:] * (width - len(row))]
    allowed = unpacked(masks, network.config.vocab_size, network.device)
    return torch.unflatten(pad_sequence([row.nonzero()[:, 0] for row in allowed], True, -1), 0, (len(turns), width))
