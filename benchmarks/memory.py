"""Peak memory under the settings for a small GPU, beside what `steadyrl check` estimates."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import sizes
from benchmarks.contenders import Trial
from benchmarks.step_time import estimated_gb, measure

LORA, NF4 = "model.lora=true", "model.quantization=nf4"
CASES = [
    ("long", ["optimizer.name=adamw-8bit"]),
    ("long", [LORA]),
    ("long", [LORA, NF4]),
    ("long", [LORA, NF4, "memory.offload_activations=true"]),
    ("hybrid", []),
    ("hybrid", [LORA, NF4, "memory.offload_activations=true"]),
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as folder:
        models = {"long": options.model, "hybrid": sizes.write_hybrid("135M", Path(folder), options.model)}
        for workload, overrides in CASES:
            trial = Trial("steadyrl", workload, models[workload], options.device, options.dtype, 2, overrides=overrides)
            print(f"{workload} {' '.join(overrides)}: estimated at {estimated_gb(trial)} GB", flush=True)
            results.append(measure(trial))
    return int(None in results)


if __name__ == "__main__":
    sys.exit(main())
