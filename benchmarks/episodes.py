"""Multi-turn rollouts on a tiny random model: their time beside the environments' own waits, and their tokens."""

import argparse
import heapq
import random
import tempfile
import time
from typing import Any

import torch

import steadyrl
from tests.support.tiny import model_folder

SLOW_SHARE, SLOW_SECONDS, QUICK_SECONDS = 0.1, 3.0, 0.05
WORKERS, TASKS, GROUP_SIZE = 32, 8, 8


class Waiting:
    """Takes 1 to 12 turns, of which one in ten is slow. The first reply decides which, so siblings differ."""

    def __init__(self) -> None:
        self.waits: list[float] = []

    def reset(self, task: Any, seed: int) -> str:
        self.seed, self.waits = seed, []
        return "start"

    def step(self, reply: str) -> steadyrl.Observation:
        if not self.waits:
            draw = random.Random(f"{self.seed} {reply}")
            turns = draw.randint(1, 12)
            self.waits = [SLOW_SECONDS if draw.random() < SLOW_SHARE else QUICK_SECONDS for _ in range(turns)]
        seconds = self.waits.pop()
        time.sleep(seconds)
        return steadyrl.Observation(str(seconds), reward=len(reply), done=not self.waits)


class Endless:
    def reset(self, task: Any, seed: int) -> str:
        return "start"

    def step(self, reply: str) -> steadyrl.Observation:
        return steadyrl.Observation(f"you said {reply} and may go on", reward=len(reply))


class Spy(steadyrl.Callback):
    def on_rollouts(self, step: int, groups: Any) -> None:
        self.episodes = [episode for group in groups for episode in group.episodes]


def one_step(model: str, env: dict[str, Any], tasks: int, **sections: Any) -> tuple[Any, list[steadyrl.Episode]]:
    spy = Spy()
    with tempfile.TemporaryDirectory() as folder:
        result = steadyrl.train(
            model={"name": model, "device": "cpu"},
            data=[{"prompt": f"task {number}"} for number in range(tasks)],
            env=env | {"stuck_turns": 0},
            batch={"prompts_per_step": tasks, "group_size": GROUP_SIZE},
            sampling={"max_new_tokens": 8},
            run={"steps": 1, "output": f"{folder}/run"},
            callbacks=[spy],
            quiet=True,
            **sections,
        )
    return result.metrics, spy.episodes


def ideal_seconds(episodes: list[steadyrl.Episode]) -> float:
    """The waits alone, if each episode takes the first worker that is free."""
    free_at = [0.0] * WORKERS
    for episode in episodes:
        heapq.heapreplace(free_at, free_at[0] + sum(float(one.observation) for one in episode.play.exchanges))
    return max(free_at)


def slow_environments(model: str) -> None:
    metrics, episodes = one_step(model, {"name": Waiting, "max_turns": 12, "workers": WORKERS}, TASKS)
    seconds, ideal = metrics["sampling_seconds"], ideal_seconds(episodes)
    print(
        f"{len(episodes)} episodes on {WORKERS} workers: {seconds:.1f} s, ideal {ideal:.1f} s, {seconds / ideal:.2f}x"
    )


def long_transcripts(model: str, **memory: int) -> None:
    counts = []

    def count(module: torch.nn.Module, inputs: Any) -> None:
        if isinstance(module, torch.nn.Embedding) and not torch.is_grad_enabled():
            counts.append(inputs[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        metrics, episodes = one_step(model, {"name": Endless, "max_turns": 20}, tasks=1, memory=memory)
    tokens = sum(len(episode.turns[-1].prompt.ids + episode.turns[-1].sampled_ids) for episode in episodes)
    print(
        f"8 episodes of 20 turns, {memory}: {sum(counts):,} tokens computed for {tokens:,}, "
        f"{sum(counts) / tokens:.2f}x; recomputed_tokens {metrics.get('recomputed_tokens')}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="in place of the tiny one")
    model = parser.parse_args().model or str(model_folder(max_position_embeddings=2048))
    slow_environments(model)
    long_transcripts(model, sampling_batch=7)
    long_transcripts(model, kv_cache_tokens=6000)
    print("With Qwen3.5's layers:")
    long_transcripts(str(model_folder("qwen3_5_text", max_position_embeddings=2048)), sampling_batch=7)


if __name__ == "__main__":
    main()
