"""The published formulas, token by token, on stock transformers. Nothing here calls steadyrl."""

import math

import torch


def distributions(model, turn, temperature=1.0):
    ids = torch.tensor([turn.prompt.ids + turn.sampled_ids])
    logits = model(input_ids=ids, use_cache=False).logits[0, len(turn.prompt.ids) - 1 : -1]
    return (logits.double() / temperature).log_softmax(-1)


def logprobs(model, turn, temperature=1.0):
    return distributions(model, turn, temperature)[range(len(turn.sampled_ids)), list(turn.sampled_ids)]


def loss(model, turns, advantages, algorithm, *, old=None, reference=None, temperature=1.0, max_new_tokens=0):
    """One batch, one graph. `old` and `reference` hold a tensor of log-probs for each turn."""
    sums = []
    for index, (turn, advantage) in enumerate(zip(turns, advantages, strict=True)):
        table = distributions(model, turn, temperature)
        new = table[range(len(table)), list(turn.sampled_ids)]
        before = new.detach() if old is None else old[index]
        drift = [float(before[at]) - turn.logprobs[at] for at in range(len(new))]
        total = 0
        for at in range(len(new)):
            token_ratio = torch.exp(new[at] - before[at])
            ratio = torch.exp((new - before).mean()) if algorithm.ratio == "sequence" else token_ratio
            total += _surrogate(ratio, new[at], advantage, algorithm) * _importance(drift, at, algorithm)
            if algorithm.kl_coef:
                d = reference[index][at] - new[at]
                kl = {"k1": -d, "k2": d * d / 2, "k3": torch.exp(d) - d - 1, "abs": d.abs()}[algorithm.kl_estimator]
                total += algorithm.kl_coef * kl * (token_ratio if algorithm.kl_times_ratio else 1)
            total += algorithm.entropy_coef * (table[at].exp() * table[at]).sum()
        sums.append(total)
    lengths = [len(turn.sampled_ids) for turn in turns]
    if algorithm.averaging == "sequence":
        return sum(total / length for total, length in zip(sums, lengths, strict=True)) / len(turns)
    divisors = {"token": sum(lengths), "constant": len(turns) * max_new_tokens, "sum": len(turns)}
    return sum(sums) / divisors[algorithm.averaging]


def _surrogate(ratio, logprob, advantage, algorithm):
    clipped = ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
    if algorithm.clipping == "weight":
        return -clipped.detach() * advantage * logprob
    if algorithm.clipping == "soft":
        tau = algorithm.soft_tau_positive if advantage > 0 else algorithm.soft_tau_negative
        return -advantage * 4 / tau * torch.sigmoid(tau * (ratio - 1))
    if algorithm.clipping == "none":
        return -ratio * advantage
    value = -min(ratio * advantage, clipped * advantage)
    if algorithm.dual_clip and advantage < 0:
        return min(value, ratio * 0 - algorithm.dual_clip * advantage)
    return value


def _importance(drift, at, algorithm):
    if algorithm.importance_sampling == "none":
        return 1
    level, beyond = algorithm.importance_sampling.split("-")
    weight = math.exp(sum(drift) if level == "sequence" else drift[at])
    return weight if weight <= algorithm.importance_cap else {"mask": 0, "truncate": algorithm.importance_cap}[beyond]


def gradient(model):
    """All gradients as one float64 vector on the CPU."""
    parts = [torch.zeros_like(w) if w.grad is None else w.grad for w in model.parameters() if w.requires_grad]
    return torch.cat([part.flatten() for part in parts]).cpu().double()


def distance(ours, theirs):
    assert theirs.norm() > 0
    return float((ours - theirs).norm() / theirs.norm())
