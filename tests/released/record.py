"""What a release offers and computes. `python -m tests.released.record`, run on a release, writes the fixtures."""

import dataclasses
import importlib
import inspect
import json
import tempfile
import typing
from pathlib import Path

from pydantic import BaseModel

import steadyrl
from tests.support.envs import Slides
from tests.support.runs import metrics
from tests.support.tiny import ROWS, Recorder, model_folder, train
from tests.support.vision import picture, vision_folder

FIXTURES = Path(__file__).parents[1] / "fixtures/released"
COMMANDS = ("train", "evaluate", "verify", "check", "convert", "history", "investigate", "diagnose")
SHOWN = [{"prompt": "a"}, {"prompt": "b", "image": picture(1)}]


class Counting:
    def reset(self, task, seed):
        self.total = seed % 7
        return f"at {self.total}"

    def step(self, reply):
        self.total += sum(reply.encode())
        return steadyrl.Observation(f"at {self.total % 100}", reward=self.total % 3, done=self.total % 4 == 0)


# The release sampled ids in the padding of a vocabulary, which was a fault. So these models have none.
RUNS = {
    "grpo": dict,
    "long answers": lambda: {"sampling": {"max_new_tokens": 150}, "data": {"train": ROWS, "system_prompt": "ab " * 20}},
    "dapo": lambda: {"algorithm": "dapo", "batch": {"updates_per_step": 3}},
    "remax": lambda: {"algorithm": "remax"},
    "filters": lambda: {"sampling": {"temperature": 0.7, "top_k": 9, "top_p": 0.9}},
    "lora and kl": lambda: {"model": {"lora": {"rank": 2}}, "algorithm": {"kl_coef": 0.1}},
    "windows": lambda: {"model": {"name": model_folder("gemma2")}},
    "hybrid": lambda: {"model": {"name": model_folder("lfm2")}},
    "constraint": lambda: {
        "model": {"name": vision_folder(padding=0)},
        "sampling": {"constraint": {"regex": "[a-f]{1,5}"}},
    },
    "images": lambda: {"model": {"name": vision_folder("qwen2_5_vl", padding=0)}, "data": SHOWN},
    "transcript": lambda: {"env": {"name": Counting, "max_turns": 4}, "algorithm": "gspo"},
    "screens": lambda: {
        "model": {"name": vision_folder("qwen3_vl", padding=0)},
        "env": {"name": Slides, "max_turns": 3, "context": "fresh"},
    },
    "trl": lambda: {"run": {"trainer": "trl"}},
}


def seeded_run(name, folder):
    recorder = Recorder()
    train(folder, ["run.steps=2", "model.device=cpu", "optimizer.eps=1e-4"], callbacks=[recorder], **RUNS[name]())
    episodes = [episode for groups in recorder.groups for group in groups for episode in group.episodes]
    lines = metrics(folder)
    return {
        "tokens": [" | ".join(" ".join(map(str, turn.sampled_ids)) for turn in one.turns) for one in episodes],
        "grad_norms": [line["grad_norm"] for line in lines],
        "metrics": " ".join(json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[0])),
        "data": json.loads(Path(folder, "run.json").read_text())["learning_settings"]["data.train"],
    }


def interface():
    """One line for each thing that a program may rely on."""
    lines = [line for name in steadyrl.__all__ for line in _members(name, getattr(steadyrl, name))]
    for name in COMMANDS:
        parameters = importlib.import_module(f"steadyrl.cli.{name}").command.params
        lines += [f"command {name} {flag}" for parameter in parameters for flag in parameter.opts]
    return lines + list(_recipe_keys(steadyrl.Recipe, "recipe "))


def _members(name, value):
    yield name
    if inspect.isfunction(value):
        for position, parameter in enumerate(inspect.signature(value).parameters.values()):
            place = f" at {position}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            yield f"{name}({parameter.name}{place}{default})"
        return
    if dataclasses.is_dataclass(value):
        yield from (f"{name}.{field.name} at {at}" for at, field in enumerate(dataclasses.fields(value)))
    for member, attribute in vars(value).items():
        if inspect.isfunction(attribute) and not member.startswith("_"):
            yield from _members(f"{name}.{member}", attribute)
        elif isinstance(attribute, property):
            yield f"{name}.{member}"


def _recipe_keys(section, prefix):
    for name, field in section.model_fields.items():
        kinds = [field.annotation, *typing.get_args(field.annotation)]
        inner = [kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, BaseModel)]
        if inner:
            yield from _recipe_keys(inner[0], f"{prefix}{name}.")
        else:
            default = "required" if field.is_required() else repr(field.get_default(call_default_factory=True))
            yield f"{prefix}{name} = {default}"


if __name__ == "__main__":
    (FIXTURES / "interface.txt").write_text("\n".join(interface()) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        runs = {name: seeded_run(name, f"{scratch}/{name}") for name in RUNS}
    (FIXTURES / "seeded-runs.json").write_text(json.dumps(runs, indent=1) + "\n")
