"""Tries whether a recurrent state carries its gradient back. If it did not, every logit would still be right."""

import torch
from torch import Tensor

from steadyrl.model.network import Network
from steadyrl.model.recurrent import Mixer

# A lost gradient gives 1. Rounding in bfloat16 gives a few hundredths.
HAND_OVER_TOLERANCE = 0.3
_PROMPT_TOKENS, _COMPLETION_TOKENS = 8, 4


@torch.enable_grad()
def hand_over_error(network: Network) -> float:
    """The worst relative error, over one mixer of each kind."""
    mixers = {type(module): Mixer(module, module.forward) for module in network.mixers}
    return max((_error(network, mixer) for mixer in mixers.values()), default=0.0)


def _error(network: Network, mixer: Mixer) -> float:
    shape = (2, 1, _PROMPT_TOKENS + _COMPLETION_TOKENS, network.shape.width)
    inputs, direction = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(
        network.device, network.compute_dtype
    )

    def gradient(completion: Tensor) -> Tensor:
        found: Tensor = torch.autograd.grad(completion, inputs, direction[:, _PROMPT_TOKENS:].to(completion.dtype))[0]
        return found[0, :_PROMPT_TOKENS].float()

    inputs = inputs.clone().requires_grad_()
    with network.autocast():
        whole = mixer.stock_forward(inputs)[:, _PROMPT_TOKENS:]
        _, state = mixer(inputs[:, :_PROMPT_TOKENS], ())
        continued, _ = mixer(inputs[:, _PROMPT_TOKENS:], state)
    expected, found = gradient(whole), gradient(continued)
    # The first tokens lie beyond the convolution's reach, so only the recurrent matrices can carry their gradient.
    far_tokens = _PROMPT_TOKENS - state[0].shape[-1] + 1
    parts = [slice(None), slice(far_tokens)] if len(state) > 1 and far_tokens > 0 else [slice(None)]
    return max(float((found[part] - expected[part]).norm() / expected[part].norm().clamp(min=1e-20)) for part in parts)
