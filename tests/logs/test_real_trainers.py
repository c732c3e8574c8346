"""Failures made on purpose with our trainer, and the logs of TRL itself."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import steadyrl
from steadyrl.audit.logs.reader import read_runs
from tests.support.repos import Repo
from tests.support.runs import read_lines
from tests.support.tiny import model_folder


class Breaks(steadyrl.Callback):
    """A reward that goes to 0 at a step, as when its service dies."""

    def __init__(self, at):
        self.at, self.step, self.told = at, 1, []

    def score(self, completions, **columns):
        return [(0.9 + sum(map(ord, text)) % 7 / 60) * (self.step < self.at) for text in completions]

    def on_start(self, folder, steps_done):
        self.step = steps_done + 1

    def on_step(self, step, metrics):
        self.step = step + 1

    def on_finding(self, finding):
        self.told.append((finding.rule, self.step - 1))


def train(project, *overrides, at=999, **options):
    reward = Breaks(at)
    steadyrl.train(project, overrides, rewards=[reward.score], callbacks=[reward], quiet=True, **options)
    return reward.told


def checkpoints(folder):
    return sorted(int(path.name[5:]) for path in (folder / "checkpoints").iterdir())


def test_the_trainer_warns_at_the_onset_and_keeps_a_checkpoint_from_before(project):
    told, folder = train(project, "run.steps=22", "run.save_every=1", at=13), project.parent / "run"
    assert [entry for entry in told if entry[0] == "reward-collapse"] == [("reward-collapse", 15)]
    assert checkpoints(folder) == [11, 12, 21, 22] and (folder / "before-onset").resolve().name == "step-000011"
    (found,) = steadyrl.diagnose(folder)
    assert (found.verdict, found.onset_step) == ("failed", 13)


def test_it_can_stop_there_and_be_resumed(project):
    settings, folder = ("run.steps=20", "run.save_every=4", "run.stop_on=failed"), project.parent / "run"
    with pytest.raises(steadyrl.RunError, match=r"(?s)reward-collapse from step 12.*Step 14 is saved"):
        train(project, *settings, at=12)
    assert not train(project, *settings, at=12, resume=True) and checkpoints(folder) == [8, 16, 20]


@pytest.mark.slow
def test_a_sound_run_keeps_only_what_was_asked(project):
    assert not train(project, "run.steps=20", "run.save_every=1", "run.stop_on=warning", "sampling.max_new_tokens=64")
    assert checkpoints(project.parent / "run") == [19, 20]


def test_a_constant_reward(project):
    told = dict(train(project, "run.steps=10", at=1))
    (found,) = steadyrl.diagnose(project.parent / "run")
    assert (found.verdict, found.onset_step, told["zero-gradient"]) == ("failed", 1, 8)
    assert "batch.group_size" in found.findings[0].fix


def test_far_too_high_a_learning_rate(project):
    def varied(completions, **columns):
        return [len(set(text)) / 16 for text in completions]

    overrides = ["run.steps=12", "optimizer.lr=3", "sampling.max_new_tokens=16", "batch.group_size=8"]
    steadyrl.train(project, overrides, rewards=[varied], quiet=True)
    (found,) = steadyrl.diagnose(project.parent / "run")
    assert (found.verdict, found.findings[0].rule) == ("failed", "reward-collapse") and found.onset_step in (2, 3)
    assert "optimizer.lr" in found.findings[0].fix


def test_a_run_whose_weights_overflow(project):
    with pytest.raises(steadyrl.RunError):
        steadyrl.train(project, ["optimizer.lr=1e30"], quiet=True)
    assert steadyrl.diagnose(project.parent / "run")[0].verdict == "failed"


def test_the_baseline_names_settings_versions_and_commits(project):
    repo = Repo()
    files = {path.name: path.read_text() for path in project.parent.iterdir()}
    repo.commit(files)
    steadyrl.train("repo/recipe.yaml", ["run.output=good", "run.steps=1"], quiet=True)
    raised = repo.commit({"recipe.yaml": files["recipe.yaml"].replace("1e-3", "1e-1")}, "Raise the rate")
    rewritten = repo.commit({"rewards.py": files["rewards.py"].replace("% 7", "% 5")})
    steadyrl.train("repo/recipe.yaml", ["run.output=bad", "run.steps=1", "memory.update_micro_batch=1"], quiet=True)
    described = json.loads(Path("good/run.json").read_text())
    described["versions"]["transformers"] = "1.0"
    Path("good/run.json").write_text(json.dumps(described))

    comparison = steadyrl.diagnose("bad", baseline="good")[0].comparison
    assert [(one.name, one.effect, [commit.sha for commit in one.commits]) for one in comparison.settings] == [
        ("optimizer.lr", "learning", [raised]),
        ("rewards.0.function", "learning", [rewritten]),
        ("memory.update_micro_batch", "resources", []),
    ]
    assert [(one.name, one.before) for one in comparison.versions] == [("transformers", "1.0")]
    assert steadyrl.diagnose("good", baseline="bad")[0].comparison.settings[0].commits[0].sha == raised
    shutil.move("repo", "moved")
    assert "--repo" in steadyrl.diagnose("bad", baseline="good")[0].comparison.notes[-1]
    assert steadyrl.diagnose("bad", baseline="good", repository="moved")[0].comparison.settings[0].commits
    assert read_lines("bad/metrics.jsonl")[0]["reward"] == read_runs(Path("bad"))[0].series["reward"].values[0]


@pytest.mark.slow
def test_trls_console_state_and_event_files_agree():
    script = f"""
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
config = GRPOConfig("out", use_cpu=True, max_steps=12, logging_steps=3, num_generations=2, max_completion_length=4,
    per_device_train_batch_size=2, per_device_eval_batch_size=2, eval_strategy="steps", eval_steps=6,
    report_to="tensorboard", save_strategy="no")
data = Dataset.from_list([{{"prompt": "a"}}] * 4)
def score(completions, **columns): return [sum(map(ord, text)) % 7 for text in completions]
trainer = GRPOTrainer({str(model_folder())!r}, score, config, data, data)
trainer.train()
trainer.save_state()
"""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with Path("console.log").open("w") as log:
        done = subprocess.run([sys.executable, "-c", script], stdout=log, stderr=log, env=environment)
    assert done.returncode == 0, Path("console.log").read_text()
    (state,), *others = (read_runs(Path(place)) for place in ("out", "console.log", "out/runs"))
    assert state.series["reward"].steps.tolist() == [3, 6, 9, 12]
    for (run,) in others:
        for metric in ("reward", "entropy", "grad_norm", "evaluation"):
            assert run.series[metric].steps.tolist() == state.series[metric].steps.tolist()
            assert run.series[metric].values == pytest.approx(state.series[metric].values, rel=1e-3)
        assert run.framework == "trl"
