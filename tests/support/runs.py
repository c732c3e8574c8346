"""Reading run folders as an outside script would."""

import json
from pathlib import Path

from safetensors.torch import load_file


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def metrics(folder):
    """Without the timings, which no two runs share."""
    lines = read_lines(Path(folder) / "metrics.jsonl")
    return [{key: value for key, value in line.items() if not key.endswith("_seconds")} for line in lines]


def weights(folder):
    (path,) = Path(folder).glob("*.safetensors")
    return load_file(path)


def largest_difference(folder, other):
    ours, theirs = weights(folder), weights(other)
    assert ours.keys() == theirs.keys()
    return max(float((ours[name].double() - theirs[name].double()).abs().max()) for name in ours)
