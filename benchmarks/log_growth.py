"""Whole-process time and peak memory of `steadyrl diagnose` on logs of 10 and 100 MB, in each format."""

import json
import random
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.processes import timed

FILLER = {f"timing/part_{number}": 0.123456789 for number in range(20)}


def metrics(names: str) -> dict[str, float]:
    return {name: random.uniform(0.4, 0.6) for name in names.split()}


def trl(step: int) -> str:
    bar = f"\r 10%|█   | {step}/9999999 [00:01<00:02,  1.00it/s]"
    return f"{bar}\r    \r{metrics('loss reward entropy grad_norm kl') | FILLER}\n{bar}"


def verl(step: int) -> str:
    row = metrics("critic/score/mean actor/entropy actor/grad_norm") | FILLER
    return f"\x1b[36m(Runner pid=1)\x1b[0m step:{step} - {' - '.join(f'{k}:{v}' for k, v in row.items())}\n"


def easyr1(step: int) -> str:
    lines = [f"Step {step}", "reward:", f"  overall: {random.random():.3f}", "timing:"]
    return "".join(f"(Runner pid=1) {line}\n" for line in [*lines, *(f"  part_{n}: 0.123" for n in range(40))])


def events(step: int) -> bytes:
    """Without checksums, which the reader does not look at."""
    number = bytes([step & 127 | 128, step >> 7 & 127 | 128, step >> 14 & 127 | 128, step >> 21])
    records = [b"\t" + bytes(8) + b"\x1a\rbrain.Event:2"] * (step == 1)
    for tag, value in metrics("train/reward train/entropy train/grad_norm train/other").items():
        entry = b"\n%c%s\x15%s" % (len(tag), tag.encode(), struct.pack("<f", value))
        records.append(b"\t" + bytes(8) + b"\x10%s*%c\n%c%s" % (number, len(entry) + 2, len(entry), entry))
    return b"".join(struct.pack("<Q4x", len(record)) + record + bytes(4) for record in records)


def bare_row(step: int) -> str:
    return json.dumps({"step": step} | metrics("reward entropy grad_norm kl"))


WRITERS: dict[str, Callable[[int], str | bytes]] = {
    "TRL console": trl,
    "verl console": verl,
    "EasyR1 console": easyr1,
    "JSON lines, 4 metrics": lambda step: bare_row(step) + "\n",
    "trainer_state.json, 4 metrics": lambda step: '{"log_history": [' * (step == 1) + bare_row(step) + ",\n",
    "CSV, 4 metrics": lambda step: (
        "step,reward,entropy,grad_norm,kl\n" * (step == 1)
        + ",".join(map(str, [step, *metrics("a b c d").values()]))
        + "\n"
    ),
    "TensorBoard, 4 metrics": events,
    "TRL console, runs of 50 steps": lambda step: trl((step - 1) % 50 + 1),
}

if __name__ == "__main__":
    for label, write in WRITERS.items():
        with tempfile.TemporaryDirectory() as folder, (path := Path(folder, "log")).open("wb") as file:
            step, figures = 0, []
            for size_bytes in (10**7, 10**8):
                while file.tell() < size_bytes:
                    written = write(step := step + 1)
                    file.write(written if isinstance(written, bytes) else written.encode())
                file.flush()
                figures.append(timed("diagnose", str(path), repeats=1))
            print(f"{label:<32}{'    '.join(figures)}", flush=True)
