"""Seconds per step and peak memory, beside TRL's GRPOTrainer in the fastest of several settings."""

import argparse
import importlib.metadata
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path

from benchmarks.contenders import Measured, Trial

WORKLOADS = ["long", "short", "vision"]


@dataclass(frozen=True)
class Result:
    label: str
    step_seconds: float
    tokens_per_step: float
    peak_gb: float


def measure(trial: Trial, label: str) -> Result | None:
    """In a process of its own, so that its peak memory is its own. The first step is warm-up."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "measured.json"
        command = [sys.executable, "-m", "benchmarks.contenders", json.dumps(asdict(trial)), str(output)]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
        if finished.returncode:
            reason = (finished.stderr.strip().splitlines() or [f"exit code {finished.returncode}"])[-1]
            print(f"  {label:<40} failed: {reason}", flush=True)
            return None
        measured = Measured(**json.loads(output.read_text()))
    seconds = statistics.fmean(end - start for start, end in pairwise(measured.step_ends))
    result = Result(label, seconds, statistics.fmean(measured.sampled_tokens[1:]), measured.peak_bytes / 1e9)
    print(f"  {label:<40} {seconds:7.2f} s {result.tokens_per_step:6.0f} tokens {result.peak_gb:6.2f} GB", flush=True)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vision-model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one of warm-up")
    parser.add_argument("--trl-micro-batches", nargs="+", type=int, choices=[1, 2, 4, 8, 16], default=[16, 4])
    parser.add_argument("--trl-continuous-batching", action="store_true", help="also try TRL with it")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be 1 or more")

    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "trl"))
    print(f"{options.dtype} on {options.device} ({platform.machine()}, {os.cpu_count()} cores)")
    print(versions)
    for workload in options.workloads:
        model = options.vision_model if workload == "vision" else options.model
        print(f"\n{workload} prompts, {model}: time a step, sampled tokens a step, peak memory", flush=True)
        trial = Trial("steadyrl", workload, model, options.device, options.dtype, options.steps + 1)
        ours, peers = [], []
        for continuous in sorted({False, options.trl_continuous_batching}):
            for size in options.trl_micro_batches:
                # In turns, so that a machine whose speed drifts treats both alike.
                ours.append(measure(trial, "steadyrl"))
                label = f"TRL, micro-batch {size}" + (", continuous batching" if continuous else "")
                peer = replace(trial, trainer="TRL", micro_batch=size, continuous_batching=continuous)
                peers.append(measure(peer, label))
        fastest = min(filter(None, peers), key=lambda result: result.step_seconds, default=None)
        if None in ours or fastest is None:
            return 1
        speed = fastest.step_seconds / statistics.fmean(result.step_seconds for result in ours)
        memory = max(result.peak_gb for result in ours) / fastest.peak_gb
        print(f"  steadyrl's mean is {speed:.1f}x as fast as {fastest.label}, in {memory:.0%} of its memory")
    return 0


if __name__ == "__main__":
    sys.exit(main())
