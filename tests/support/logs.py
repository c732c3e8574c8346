"""Made-up runs, and each trainer's way of writing them down."""

import json

import numpy as np
import yaml

from steadyrl.audit.logs.recorder import Recorder

TRL_KEYS = {
    "length": "completions/mean_length",
    "truncated": "completions/clipped_ratio",
    "no_signal": "frac_reward_zero_std",
}
TRL_KEYS |= {"evaluation": "eval_reward", "mismatch": "sampling/sampling_logp_difference/mean"}
VERL_KEYS = {"reward": "critic/score/mean", "entropy": "actor/entropy_loss", "grad_norm": "actor/grad_norm"}
VERL_KEYS |= {"length": "response_length/mean"}


def healthy(seed=0, steps=200, rollouts=64, start=0.2, end=0.8):
    """Rewards are 0 or 1, and their chance rises while the entropy falls."""
    chance, progress = np.random.default_rng(seed), 1 - np.exp(-3 * np.arange(steps) / steps)

    def scattered(level, spread):
        return level * np.exp(chance.normal(0, spread, steps))

    reward = chance.binomial(rollouts, start + (end - start) * progress) / rollouts
    return {
        "reward": reward,
        "entropy": scattered(0.8 - 0.65 * progress, 0.1),
        "grad_norm": scattered(0.5, 0.4),
        "kl": scattered(0.001 + 0.05 * progress, 0.3),
        "length": scattered(200 + 100 * progress, 0.1),
        "truncated": scattered(0.03, 0.3),
        "mismatch": scattered(0.01, 0.2),
    }


def collapsed(seed=0, at=120, **options):
    """`at` is the first step that is worse."""
    run = healthy(seed, **options)
    run["reward"][at - 1 :] *= np.maximum(0.02, 0.5 - 0.15 * np.arange(len(run["reward"]) - at + 1))
    return run


def rows(run, keys, every=1):
    """Each with its step. Keys that `keys` does not rename are TRL's as they are, and no one else's."""
    for at in range(every - 1, len(run["reward"]), every):
        named = {keys.get(name, name): values[at] for name, values in run.items() if keys is TRL_KEYS or name in keys}
        yield at + 1, {key: float(value) for key, value in named.items() if value is not None}


def as_run(run):
    recorder = Recorder("made up")
    for step, row in rows(run, TRL_KEYS):
        recorder.add(step, row.items())
    return recorder.current()


def bar(step, total):
    return f"\r{100 * step // total:>3}%|██   | {step}/{total} [00:01<00:02,  1.00it/s]"


def trl_console(run, every=1, buffered_rows=1, first=1, finished=True):
    """As tqdm and a buffered standard output leave it."""
    total, logged, waiting = len(run["reward"]), dict(rows(run, TRL_KEYS, every)), []
    text = "Loading checkpoint shards: 100%|██| 4/4 [00:00<00:00]\n" + bar(0, total)
    for step in range(first, total + 1):
        text += bar(step, total)
        if step in logged:
            waiting.append(str({"loss": 0.0, **logged[step], "epoch": round(step / 5000, 2)}) + "\n")
            flushed = [waiting.pop(0) for _ in waiting.copy()] if len(waiting) == buffered_rows else []
            text += "\r     \r" + "".join(flushed) + bar(step, total)
    return text + ("".join(waiting) + "{'train_runtime': 9.0, 'train_loss': 0.0}\n") * finished


def ray(line):
    return f"\x1b[36m(Runner pid=7, ip=10.0.0.1)\x1b[0m {line}\n"


def verl_console(run, first=1):
    logged = (
        (step, " - ".join(f"{key}:{value:.3f}" for key, value in row.items())) for step, row in rows(run, VERL_KEYS)
    )
    return "".join(
        f"Training Progress:{bar(step, 999)[1:]}{ray(f'step:{step} - {text}')}"
        for step, text in logged
        if step >= first
    )


def nested(row):
    tree = {}
    for key, value in row.items():
        *sections, leaf = key.split("/")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[leaf] = value
    return tree


def easyr1_console(run):
    blocks = (f"Step {step}\n{yaml.dump(nested(row))}" for step, row in rows(run, VERL_KEYS))
    return "".join(ray(line) + "(Worker pid=8) busy\n" for block in blocks for line in block.split("\n"))


def nemo_console(run, steps_per_epoch=70):
    text = ""
    for at, reward in enumerate(run["reward"]):
        epoch, step = divmod(at, steps_per_epoch)
        text += f"\n{'=' * 25} Epoch {epoch + 1}/9 {'=' * 25}\n" * (step == 0)
        text += f"\n{'=' * 25} Step {step + 1}/{steps_per_epoch} {'=' * 25}\n📊 Training Results:\n  • Loss: 0.0001\n"
        text += f"  • Avg Filtered Reward: 0.5000\n  • Avg Total Reward: {reward:.4f}\n  • Total step time: 1.00s\n"
    return text


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)
