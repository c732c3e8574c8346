"""Picks the fastest path that gives the model's own logits, by trying each on a few tokens at start-up."""

from collections.abc import Callable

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

_TOLERANCES = {torch.bfloat16: 0.1, torch.float32: 2e-4, torch.float64: 2e-5}  # on the logits' relative error
_PROMPT_TOKENS, _SAMPLED_TOKENS = 5, 3


def choose_path(loaded: Network, try_sharing: bool, notify: Notify) -> Path:
    """Leaves the model set to the attention that the chosen path needs."""
    model, config = loaded.model, loaded.model.config
    network = Network(
        model, next(model.get_input_embeddings().parameters()).dtype
    )  # no autocast, for the sharpest comparison
    ids = torch.randint(3, min(1000, network.config.vocab_size), (2, 8), generator=torch.Generator().manual_seed(0))
    ids[1, :_PROMPT_TOKENS] = ids[0, :_PROMPT_TOKENS]
    ids = ids.to(network.device)
    with torch.no_grad(), network.autocast():
        expected = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits.float()
        expected = expected[:, _PROMPT_TOKENS - 1 : -1]
    if not expected.isfinite().all():
        raise InputError("The model's logits are not finite. Its weights are damaged; start from another checkpoint.")

    def fault(make: Callable[[Network], Path]) -> str | None:
        try:
            with torch.no_grad():
                error = _relative_error(network, make(network), ids, expected)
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
    raise InputError(f"steadyrl cannot reproduce this {config.model_type} model's logits: {reason}. Choose another.")


def _relative_error(network: Network, path: Path, ids: Tensor, expected: Tensor) -> float:
    """The worse of scoring and decoding, on two rows that share a prompt."""
    prompt = Prompt("", tuple(ids[0, :_PROMPT_TOKENS].tolist()))
    turns = [Turn(prompt, tuple(row), (0.0,) * len(row), "length") for row in ids[:, _PROMPT_TOKENS:].tolist()]
    (scored,) = path.passes(turns, len(turns))

    decoder = path.decoder([prompt], [0, 0])
    decoded = [decoder.hidden]
    for at in range(_PROMPT_TOKENS, _PROMPT_TOKENS + _SAMPLED_TOKENS - 1):
        decoder.advance(ids[:, at])
        decoded.append(decoder.hidden)

    logits = network.logits(torch.cat([scored.hidden, torch.stack(decoded, dim=1).flatten(0, 1)])).float()
    expected = expected.flatten(0, 1).repeat(2, 1).log_softmax(dim=-1)
    spread = (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1).clamp(min=1e-6)
    return float(((logits.log_softmax(dim=-1) - expected).norm(dim=-1) / spread).max())
