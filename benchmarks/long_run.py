"""Resident memory over many steps and many rows, on a tiny random model so that a leak would stand out."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

import steadyrl
from tests.support.tiny import model_folder, varied


class Watch(steadyrl.Callback):
    def __init__(self, steps: int) -> None:
        self._every, self._started = max(1, steps // 5), time.perf_counter()

    def on_start(self, folder: Path, steps_done: int) -> None:
        print(f"ready after {time.perf_counter() - self._started:.0f} s")

    def on_step(self, step: int, metrics: Any) -> None:
        if step % self._every == 0:
            print(f"step {step}: {psutil.Process().memory_info().rss / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "tasks.jsonl"
        with data.open("w") as file:
            file.writelines(json.dumps({"prompt": f"say {row}", "answer": row}) + "\n" for row in range(options.rows))
        steadyrl.train(
            model={"name": model_folder(), "device": "cpu"},
            data=data,
            rewards=[varied],
            algorithm={"kl_coef": 0.01},
            batch={"prompts_per_step": 2, "group_size": 4},
            sampling={"max_new_tokens": 8},
            run={"steps": options.steps, "output": Path(folder) / "run"},
            callbacks=[Watch(options.steps)],
            quiet=True,
        )


if __name__ == "__main__":
    main()
