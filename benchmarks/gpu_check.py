"""The tests that a device can change, then a benchmark beside TRL. Without a GPU, the same on the CPU at toy size."""

import importlib.util
import os
import sys
import time
from contextlib import suppress

import psutil
import torch

NEEDED = ("cachetools", "datasets", "hypothesis", "peft", "pydantic", "pytest", "rich", "trl", "xdist")
TESTS = (
    "tests/test_gpu.py",
    "tests/inference/test_contract.py",
    "tests/inference/test_local.py",
    "tests/learning/test_gradients.py",
    "tests/model/test_attention_backends.py",
    "tests/model/test_hybrids.py",
    "tests/model/test_routing.py",
    "tests/learning/test_float16.py",
    "tests/experiments/test_trl_parity.py",
)
NEEDS_BITSANDBYTES = "tests/training/test_small_gpu.py"
LIMIT_SECONDS = 280  # for each of the two parts, so that the whole ends within ten minutes


def run(name: str, arguments: list[str], device: str) -> bool:
    print(f"\n== {name}", flush=True)
    started = time.monotonic()
    environment = os.environ | {"STEADYRL_TEST_DEVICE": device, "HF_HUB_OFFLINE": "1"}
    process = psutil.Popen([sys.executable, "-m", *arguments], env=environment)
    try:
        passed = process.wait(LIMIT_SECONDS) == 0
    except psutil.TimeoutExpired:
        passed = False
        for started_here in (*process.children(recursive=True), process):  # or they would keep the GPU busy
            with suppress(psutil.NoSuchProcess):
                started_here.kill()
    print(f"== {name} {'passed' if passed else 'FAILED'} after {time.monotonic() - started:.0f} s", flush=True)
    return passed


def main() -> int:
    missing = [name for name in NEEDED if importlib.util.find_spec(name) is None]
    if missing:
        sys.exit(f"{sys.executable} cannot import {', '.join(missing)}. Install them, or run `make test` for a .venv.")
    has_gpu = torch.cuda.is_available()
    device, size = ("cuda", "0.5B") if has_gpu else ("cpu", "toy")
    print(torch.cuda.get_device_name() if has_gpu else "No GPU was found, so this only shows that the check runs.")
    processes = str(min(6, os.cpu_count() or 1))
    tests = ["pytest", "--quiet", "--numprocesses", processes, *TESTS]
    has_bitsandbytes = importlib.util.find_spec("bitsandbytes") is not None
    tests += [NEEDS_BITSANDBYTES] * has_bitsandbytes
    benchmark = ["benchmarks.step_time", "--device", device, "--size", size, "--workloads", "long", "hybrid"]
    benchmark += ["--steps", "2", "--trl-micro-batches", "16", "--no-trl-continuous-batching"]
    results = [run("tests", tests, device), run("benchmark", benchmark, device)]
    if not has_bitsandbytes:
        print("bitsandbytes is not installed, so 4-bit weights and 8-bit Adam were NOT checked.")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
