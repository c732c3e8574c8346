"""Picks the fastest path that gives the model's own logits, by trying each on a few tokens at start-up."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from steadyrl.core.episodes import Prompt, Turn
from steadyrl.core.errors import InputError, first_line
from steadyrl.core.findings import Finding, Notify
from steadyrl.model import attention
from steadyrl.model.memory import is_out_of_memory
from steadyrl.model.network import Network
from steadyrl.model.path import Path
from steadyrl.model.plain_path import PlainPath
from steadyrl.model.shared_path import SharedPath
from steadyrl.tasks.images import to_picture

_TOLERANCES = {torch.bfloat16: 0.1, torch.float32: 2e-4, torch.float64: 2e-5}  # on the logits' relative error
_PROMPT_TOKENS, _SAMPLED_TOKENS = 5, 3
_TESTED_VISION_FAMILIES = ("idefics3", "qwen2_5_vl", "qwen3_vl")


def choose_path(loaded: Network, try_sharing: bool, notify: Notify) -> Path:
    """Leaves the model set to the attention that the chosen path needs."""
    model, config = loaded.model, loaded.attention_config
    dtype = next(model.get_input_embeddings().parameters()).dtype  # no autocast, for the sharpest comparison
    network = Network(model, dtype, loaded.tower)
    turns = _trial_turns(network)
    with torch.no_grad():
        ids = torch.tensor([turn.prompt.ids + turn.sampled_ids for turn in turns], device=network.device)
        expected = network.stock_logits(ids, [turn.prompt for turn in turns]).float()[:, -_SAMPLED_TOKENS - 1 : -1]
    if not expected.isfinite().all():
        raise InputError("The model's logits are not finite. Its weights are damaged; start from another checkpoint.")

    def fault(make: Callable[[Network], Path]) -> str | None:
        try:
            with torch.no_grad():
                error = _relative_error(network, make(network), turns, expected)
        except Exception as failure:  # whatever the model's code raises, this path cannot serve it
            if is_out_of_memory(failure):
                raise
            return first_line(failure)
        return None if error <= _TOLERANCES[network.compute_dtype] else f"its logits differ by {error:.1e}"

    if try_sharing:
        stock, config._attn_implementation = config._attn_implementation, attention.NAME
        if (reason := fault(SharedPath)) is None:
            return SharedPath(loaded)
        config._attn_implementation = stock
        notify(Finding("plain-path", "warning", f"This model takes the plain path, which is slower: {reason}."))
    if (reason := fault(PlainPath)) is None:
        return PlainPath(loaded)
    if fault(lambda network: PlainPath(network, use_cache=False)) is None:
        notify(Finding("no-cache", "warning", f"This model samples without a cache, which is slow: {reason}."))
        return PlainPath(loaded, use_cache=False)
    raise InputError(
        f"steadyrl cannot reproduce this {model.config.model_type} model's logits: {reason}. Choose another."
    )


def _trial_turns(network: Network) -> list[Turn]:
    """Two rows that share a prompt. Encoding an image can take long, so only an untested family is shown one."""
    drawn = torch.randint(3, min(1000, network.config.vocab_size), (2, 8), generator=torch.Generator().manual_seed(0))
    if network.ban is not None:
        drawn = (network.ban == 0).nonzero()[:, 0].cpu()[drawn % int((network.ban == 0).sum())]
    prompt = Prompt("", tuple(drawn[0, :_PROMPT_TOKENS].tolist()))
    if network.tower and network.model.config.model_type not in _TESTED_VISION_FAMILIES:
        reader = network.tower.reader
        picture = to_picture(np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8))
        shown = reader.processor.tokenizer.encode(reader.footprint(picture).text, add_special_tokens=False)
        prompt = Prompt("", (*shown, *prompt.ids), (picture,))
    return [Turn(prompt, tuple(row), (0.0,) * len(row), "length") for row in drawn[:, _PROMPT_TOKENS:].tolist()]


def _relative_error(network: Network, path: Path, turns: list[Turn], expected: Tensor) -> float:
    """The worse of scoring and decoding."""
    (scored,) = path.passes(turns, len(turns))

    decoder = path.decoder([turns[0].prompt], [0, 0])
    decoded = [decoder.hidden]
    for at in range(_SAMPLED_TOKENS - 1):
        decoder.advance(torch.tensor([turn.sampled_ids[at] for turn in turns], device=network.device))
        decoded.append(decoder.hidden)

    logits = network.logits(torch.cat([scored.hidden, torch.stack(decoded, dim=1).flatten(0, 1)])).float()
    expected = expected.flatten(0, 1).repeat(2, 1)
    if network.ban is not None:
        logits, expected = logits[:, network.ban == 0], expected[:, network.ban == 0]
    expected = expected.log_softmax(dim=-1)
    spread = (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1).clamp(min=1e-6)
    return float(((logits.log_softmax(dim=-1) - expected).norm(dim=-1) / spread).max())
