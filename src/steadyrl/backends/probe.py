"""Loads a policy on the fastest path that gives the model's own logits, by trying each on a few tokens."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from steadyrl.core.episodes import Prompt, Turn
from steadyrl.core.errors import InputError, first_line
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.recipe import Recipe
from steadyrl.inference.cuda_graphs import CudaGraphs
from steadyrl.inference.local import make_runner
from steadyrl.inference.model_runner import Chunk
from steadyrl.model import attention
from steadyrl.model.export import relative_errors
from steadyrl.model.hand_over import HAND_OVER_TOLERANCE, hand_over_error
from steadyrl.model.info import ModelInfo, loading
from steadyrl.model.loading import load_plain_policy
from steadyrl.model.memory import is_out_of_memory, out_of_memory_as
from steadyrl.model.merged_sequence import MergedSequence
from steadyrl.model.network import Network
from steadyrl.model.policy import Policy
from steadyrl.model.widening import widened
from steadyrl.tasks.images import to_image_ref

# On the logits' relative error.
_TOLERANCES = {torch.bfloat16: 0.1, torch.float16: 0.03, torch.float32: 2e-4, torch.float64: 2e-5}
_UNRELATED_ERROR = 0.8  # no rounding comes near this
_PROMPT_TOKENS, _SAMPLED_TOKENS = 5, 3
_LOADING = "while loading the model. Use a smaller one, or model.lora with model.quantization: nf4"
_TESTED_VISION_FAMILIES = ("idefics3", "qwen2_5_vl", "qwen3_vl")


@out_of_memory_as(_LOADING)
def load_policy(recipe: Recipe, info: ModelInfo, notify: Notify, is_frozen: bool = False) -> Policy:
    """Leaves the model set to the attention that the chosen path needs."""
    plain = load_plain_policy(recipe, info, notify, is_frozen)
    model, config = plain.network.model, plain.network.config
    trials = _trials(plain)

    if recipe.memory.share_prefix and info.plain_reason is None:
        config._attn_implementation = attention.NAME
        shared = replace(plain, shares_prefix=True)
        fault = _find_fault(shared, trials)
        if fault is None:
            return shared
        if recipe.algorithm.routing_replay:
            raise InputError(f"algorithm.routing_replay cannot serve this model: {fault}. Turn it off.")
        config._attn_implementation = plain.stock_attention
        notify(Finding("plain-path", "warning", f"This model takes the plain path, which is slower: {fault}."))
    fault = _find_fault(plain, trials)
    if fault is None:
        return plain
    uncached = replace(plain, samples_with_cache=False)
    if _find_fault(uncached, trials) is None:
        notify(Finding("no-cache", "warning", f"This model samples without a cache, which is slow: {fault}."))
        return uncached
    raise InputError(
        f"steadyrl cannot reproduce this {model.config.model_type} model's logits: {fault}. Choose another."
    )


def check_on_device(policy: Policy) -> None:
    """For a policy whose path was chosen on the host, and whose kernels are therefore still untried."""
    fault = _find_fault(policy, _trials(policy))
    if fault:
        fix = "Set memory.share_prefix: false." if policy.shares_prefix else "Choose another model.dtype."
        raise InputError(f"On {policy.network.device} steadyrl cannot reproduce this model's logits: {fault}. {fix}")


@dataclass(frozen=True)
class _Trial:
    network: Network  # in the type that is tried
    turns: list[Turn]
    expected: Tensor


def _trials(policy: Policy) -> list[_Trial]:
    """In the weights' own type, for the sharpest comparison, and in the run's, for the kernels that it will use."""
    own, model = policy.network, policy.network.model
    dtypes = [next(model.get_input_embeddings().parameters()).dtype, own.compute_dtype]
    trials = []
    for dtype in dict.fromkeys(dtypes[1:] if _may_run_fused_kernels(own) else dtypes):  # some of those refuse float32
        network = own.on(model, dtype)
        turns = _trial_turns(network)
        with loading("a model that runs. Its own forward pass fails"), out_of_memory_as(_LOADING):
            trials.append(_Trial(network, turns, _stock_logits(replace(policy, network=network), turns)))
        if not trials[-1].expected.isfinite().all():
            fix = "Its weights are damaged; start from another checkpoint"
            fix = "It overflows in float16; set model.dtype: float32" if dtype == torch.float16 else fix
            raise InputError(f"The model's logits are not finite. {fix}.")
    return trials


def _find_fault(policy: Policy, trials: list[_Trial]) -> str | None:
    for trial in trials:
        try:
            error = _relative_error(replace(policy, network=trial.network), trial.turns, trial.expected)
            lost = hand_over_error(trial.network) if policy.shares_prefix else 0.0
        except Exception as failure:  # whatever the model's code raises, this path cannot serve it
            if is_out_of_memory(failure):
                raise
            return first_line(failure)
        if not (error <= _tolerance(trial.network) or _is_only_rounding(policy, trial.network, trial.turns, error)):
            return f"its logits differ by {error:.1e}"
        if not lost <= HAND_OVER_TOLERANCE:
            return "its recurrent layers do not carry a prompt's gradient"
    return None


def _may_run_fused_kernels(network: Network) -> bool:
    return bool(network.mixers) and network.device.type == "cuda"


def _tolerance(network: Network) -> float:
    """Triton's kernels multiply float32 in TF32, which has float16's digits."""
    least = _TOLERANCES[torch.float16] if _may_run_fused_kernels(network) else 0.0
    return max(least, _TOLERANCES[network.compute_dtype])


def _is_only_rounding(policy: Policy, narrow: Network, turns: list[Turn], error: float) -> bool:
    """In 16 bits, a deep model or a near tie between experts can differ as much as a fault would. float32 tells."""
    if narrow.compute_dtype.itemsize > 2 or not error < _UNRELATED_ERROR:
        return False
    wide = replace(policy, network=narrow.on(narrow.model, torch.float32))
    with suppress(RuntimeError, AssertionError), widened(narrow.model, narrow.compute_dtype):
        return _relative_error(wide, turns, _stock_logits(wide, turns)) <= _tolerance(wide.network)
    return False


@torch.no_grad()
def _stock_logits(policy: Policy, turns: list[Turn]) -> Tensor:
    network = policy.network
    ids = torch.tensor([turn.prompt.ids + turn.sampled_ids for turn in turns], device=network.device)
    with policy.as_stock():
        return network.stock_logits(ids, [turn.prompt for turn in turns]).float()[:, -_SAMPLED_TOKENS - 1 : -1]


def _trial_turns(network: Network) -> list[Turn]:
    """Two rows that share a prompt. Encoding an image can take long, so only an untested family is shown one."""
    drawn = torch.randint(3, min(1000, network.config.vocab_size), (2, 8), generator=torch.Generator().manual_seed(0))
    if network.ban is not None:
        drawn = (network.ban == 0).nonzero()[:, 0].cpu()[drawn % int((network.ban == 0).sum())]
    prompt = Prompt("", tuple(drawn[0, :_PROMPT_TOKENS].tolist()))
    if network.tower and network.model.config.model_type not in _TESTED_VISION_FAMILIES:
        reader = network.tower.reader
        image = to_image_ref(np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8))
        shown = reader.processor.tokenizer.encode(reader.footprint(image).text, add_special_tokens=False)
        prompt = Prompt("", (*shown, *prompt.ids), (image,))
    return [Turn(prompt, tuple(row), (0.0,) * len(row), "length") for row in drawn[:, _PROMPT_TOKENS:].tolist()]


@torch.no_grad()
def _relative_error(policy: Policy, turns: list[Turn], expected: Tensor) -> float:
    """The worse of scoring and decoding. Pages of two tokens bring every part of the KV cache into play."""
    network, prompt = policy.network, turns[0].prompt
    runner = make_runner(policy, page_tokens=2, max_tokens=0, graphs=CudaGraphs(network.device))
    states, hidden = runner.run([], [Chunk(None, prompt.ids, prompt.images)])
    states, decoded = list(states) * len(turns), [hidden.expand(len(turns), -1)]
    for at in range(_SAMPLED_TOKENS - 1):
        chunks = [Chunk(state, (turn.sampled_ids[at],)) for state, turn in zip(states, turns, strict=True)]
        states, hidden = runner.run(chunks, [])
        decoded.append(hidden)

    turns = [replace(turn, routes=runner.routes(state, 0)) for turn, state in zip(turns, states, strict=True)]
    (scored,) = policy.passes([MergedSequence((turn,)) for turn in turns], len(turns))
    if network.replays_routing and scored.rerouted is None:
        raise ValueError("steadyrl finds no routers in it that choose their experts by top-k")
    logits = network.logits(torch.cat([scored.hidden, torch.stack(decoded, dim=1).flatten(0, 1)])).float()
    expected = expected.flatten(0, 1).repeat(2, 1)
    if network.ban is not None:
        logits, expected = logits[:, network.ban == 0], expected[:, network.ban == 0]
    return float(relative_errors(logits, expected).max())
