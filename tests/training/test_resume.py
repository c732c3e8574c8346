import itertools
import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

import steadyrl
from steadyrl.core.run_folder import RunFolder
from steadyrl.learning.micro_batches import MicroBatchRunner
from tests.support.processes import Command
from tests.support.runs import largest_difference, metrics, read_lines
from tests.support.tiny import DEVICE, ROWS, Recorder, model_folder, train

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="runs repeat bit for bit only on a CPU")

# As much state as a run can have: a reference, a schedule, reuse of rollouts, filtering, and a best checkpoint.
STATEFUL = [
    *("algorithm.preset=dapo", "algorithm.kl_coef=0.1", "batch.prompts_per_step=3", "batch.group_size=2"),
    *("batch.epochs_per_step=2", "optimizer.schedule=cosine", "optimizer.warmup_steps=1", "sampling.max_new_tokens=4"),
    *("run.steps=5", "run.save_every=2", "run.keep_last=1", "eval.every=1", "eval.max_tasks=2"),
    *("data.eval=tasks.jsonl", "rewards.0.isolate=false"),
]


def contents(folder):
    """All that a run leaves, but for timings, paths and its record of restarts."""
    folder = Path(folder)
    varying = ("run.json", "recipe.yaml", "metrics.jsonl", ".metadata", "README.md")
    files = [path for path in folder.rglob("*") if path.is_file() and path.name not in varying]
    files = [path for path in files if not path.parent.name.startswith("final-step-")]
    best = (folder / "best").readlink() if (folder / "best").exists() else None
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}, metrics(folder), best


def wait_for_steps(command, folder, steps):
    log = Path(folder) / "metrics.jsonl"
    while not (log.exists() and log.read_text().count("\n") >= steps):
        assert command.running, command.output
        time.sleep(0.002)


@pytest.mark.parametrize(("model", "stride"), [([], 4), (["model.lora.rank=2"], 23)])
@pytest.mark.slow
def test_a_run_killed_at_any_file_operation_resumes_bit_for_bit(project, tmp_path, model, stride):
    arguments = [*STATEFUL, *model]
    steadyrl.train(project, [*arguments, "run.output=unbroken"], quiet=True)
    expected, kills, mid_save = contents("unbroken"), 0, 0
    while True:
        folder = tmp_path / f"killed-{kills}"
        command = Command(
            "train", project, *arguments, f"run.output={folder}", die_at_file_event=(folder, 1 + stride * kills)
        )
        if command.wait() == 0:
            break
        assert command.wait() == -signal.SIGKILL, command.output
        kills, mid_save = kills + 1, mid_save + any(folder.glob("checkpoints/.*.partial"))
        steadyrl.train(project, [*arguments, f"run.output={folder}"], resume=True, quiet=True)
        assert contents(folder) == expected
    assert kills * stride > 100 and mid_save * stride > 30


@pytest.mark.slow
def test_a_run_killed_again_and_again_from_outside_resumes_bit_for_bit(project):
    arguments, draw = [*STATEFUL, "run.steps=24", "rewards.0.isolate=true"], random.Random(0)
    steadyrl.train(project, [*arguments, "run.output=unbroken"], quiet=True)
    for steps in range(1, 17, 3):
        command = Command("train", project, *arguments, "run.output=killed", "--resume")
        wait_for_steps(command, "killed", steps)
        time.sleep(draw.uniform(0, 0.08))
        command.signal(signal.SIGKILL)
        assert command.wait() == -signal.SIGKILL
    with Path("killed/metrics.jsonl").open("a") as log:
        log.write('{"step": 99, "rew')
    steadyrl.train(project, [*arguments, "run.output=killed"], resume=True, quiet=True)
    assert contents("killed") == contents("unbroken")
    assert json.loads(Path("killed/run.json").read_text())["restarts"][-1]["after_step"] >= 14


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits_and_a_folder_is_never_shared(project, number):
    arguments = ["run.save_every=0", "batch.updates_per_step=2", "run.output=stopped"]
    command = Command("train", project, *arguments, "run.steps=99999")
    wait_for_steps(command, "stopped", 2)
    for resume in (False, True):
        with pytest.raises(steadyrl.InputError, match="in use by another run"):
            steadyrl.train(project, arguments, resume=resume, quiet=True)
    command.signal(number)
    assert command.wait() == 128 + number
    steps = len(metrics("stopped"))
    assert f"Step {steps} is saved" in command.output and "Traceback" not in command.output

    steadyrl.train(project, [*arguments, f"run.steps={steps + 2}"], resume=True, quiet=True)
    steadyrl.train(project, [*arguments, f"run.steps={steps + 2}", "run.output=unbroken"], quiet=True)
    assert metrics("stopped") == metrics("unbroken")
    assert largest_difference("stopped/final", "unbroken/final") == 0


def test_a_signal_during_an_update_waits_for_the_step_and_one_during_a_reward_does_not():
    class StopBeforeTheUpdate(steadyrl.Callback):
        def on_rollouts(self, step, groups):
            signal.raise_signal(signal.SIGTERM)

    def stop_and_hang(completions):
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("the reward was left to run")

    with pytest.raises(steadyrl.Interrupted, match="Step 1 is saved"):
        train("a", callbacks=[StopBeforeTheUpdate()])
    with pytest.raises(steadyrl.Interrupted, match="No step is saved"):
        train("b", rewards=[stop_and_hang])


@pytest.mark.slow
@pytest.mark.parametrize("max_file_bytes", [3_000, 30_000, 150_000], ids=["logs", "weights", "optimizer"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(project, max_file_bytes):
    arguments = ["run.save_every=1", "run.keep_last=1"]
    steadyrl.train(project, [*arguments, "run.steps=4", "run.output=unbroken"], quiet=True)
    steadyrl.train(project, [*arguments, "run.steps=2", "run.output=full"], quiet=True)
    command = Command("train", "full/recipe.yaml", "run.steps=4", "--resume", max_file_bytes=max_file_bytes)
    assert command.wait() == 1
    assert "File too large" in command.output and "Traceback" not in command.output
    assert [path.name for path in Path("full/checkpoints").iterdir()] == ["step-000002"]
    steadyrl.train("full", ["run.steps=4"], resume=True, quiet=True)
    assert contents("full") == contents("unbroken")


def test_a_failing_reward_saves_the_steps_before_it():
    def breaks_in_step_three(completions, trainer_state):
        return [index / (2 - trainer_state.global_step) for index in range(len(completions))]

    with pytest.raises(steadyrl.RunError, match=r"(?s)ZeroDivisionError.*Step 2 is saved"):
        train(rewards=[breaks_in_step_three])
    assert Path("run/checkpoints/step-000002/state.json").exists()


def test_a_dead_judge_costs_a_bounded_number_of_calls_and_then_stops_the_run():
    calls = []

    def judge(completions):
        calls.append(None)
        raise ConnectionError

    sizes = {"batch": {"prompts_per_step": 5, "group_size": 8}, "run": {"steps": 99}}
    with pytest.raises(steadyrl.RunError, match=r"(?s)scored nothing in 5 calls.*Step 4 is saved"):
        train(rewards=[{"function": judge, "on_error": "skip"}], **sizes)
    assert len(calls) == 5 * (1 + 3 + 3 + 3 * 3), "the call, its retries, three groups, and three samples of each"


@pytest.mark.parametrize(("updates", "saved"), [(1, "Step 3 is saved"), (2, "No step is saved")])
def test_a_failure_while_learning_saves_unless_the_step_is_half_made(monkeypatch, updates, saved):
    backward, calls = MicroBatchRunner.backward, itertools.count(1)

    def fail_in_the_fourth_update(*arguments):
        if next(calls) == 4:
            raise steadyrl.RunError("Out of memory")
        return backward(*arguments)

    monkeypatch.setattr(MicroBatchRunner, "backward", fail_in_the_fourth_update)
    with pytest.raises(steadyrl.RunError, match=saved):
        train(batch={"updates_per_step": updates}, run={"steps": 9})


def test_ruined_weights_never_replace_a_good_checkpoint(monkeypatch):
    monkeypatch.setattr("steadyrl.learning.learner.learning_rate", lambda _, __, done: 1e-3 if done < 2 else torch.inf)
    with pytest.raises(steadyrl.RunError, match=r"(?s)no longer finite.*Step 2 is saved"):
        train(run={"steps": 9, "save_every": 2, "keep_last": 1})
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000002"]


@pytest.mark.parametrize("error", [ConnectionResetError(104, "reset"), SystemExit(3)])
def test_a_callbacks_error_stays_its_own_and_the_step_is_saved(error):
    class Fails(steadyrl.Callback):
        def on_step(self, step, metrics):
            raise error

    with pytest.raises(type(error)):
        train(callbacks=[Fails()])
    assert Path("run/checkpoints/step-000001").exists()


def test_a_forked_child_does_not_keep_the_lock():
    folder, (waits, releases) = RunFolder(Path("run")), os.pipe()
    folder.claim(resume=False)
    forked, tells = os.pipe()
    if not (child := os.fork()):
        os.write(tells, b"!")
        os.read(waits, 1)
        os._exit(0)
    os.read(forked, 1)
    folder.release()
    try:
        assert train().steps == 3
    finally:
        os.write(releases, b"!")
        os.waitpid(child, 0)


def test_extending_a_run_sets_its_final_model_aside_and_starts_best_afresh_on_other_tasks():
    def by_prompt(prompts, trainer_state):
        return [100.0 if prompt == "easy" else trainer_state.global_step for prompt in prompts]

    train(data={"eval": [{"prompt": "easy"}]}, rewards=[by_prompt], run={"steps": 1})
    train(data={"eval": [{"prompt": "hard"}]}, rewards=[by_prompt], resume=True)
    assert Path("run/best").readlink().name == "step-000003"
    assert largest_difference("run/final-step-000001", "run/checkpoints/step-000001") == 0


def test_memory_settings_may_change_and_the_project_may_move(project):
    steadyrl.train(project, ["run.output=unbroken"], quiet=True)
    steadyrl.train(project, ["run.steps=1"], quiet=True)
    moved = project.parent.rename("moved")
    memory = ["memory.update_micro_batch=1", "memory.share_prefix=false", "run.save_every=1"]
    steadyrl.train(moved / "recipe.yaml", memory, resume=True, quiet=True)
    assert largest_difference("moved/run/final", "unbroken/final") < 1e-4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"optimizer": {"lr": 0.5}}, "optimizer.lr: 0.001 -> 0.5"),
        ({"algorithm": {"clip_high": 0.28}}, "algorithm.clip_high: 0.2 -> 0.28"),
        ({"data": ROWS[:3]}, "data.train: '5 rows"),
        ({"rewards": ["exact_match"]}, "rewards.0.function"),
    ],
)
def test_a_change_that_alters_learning_is_named_and_needs_a_flag(change, named):
    train(run={"steps": 2})
    before, recorder = contents("run"), Recorder()
    with pytest.raises(steadyrl.InputError, match=f"(?s){named}.*--allow-changes"):
        train(resume=True, **change)
    assert contents("run") == before

    train(resume=True, allow_changes=True, callbacks=[recorder], **change)
    assert named in recorder.messages("changed-on-resume")[0]
    assert named in json.loads(Path("run/run.json").read_text())["restarts"][0]["changes"][0]
    assert metrics("run")[2]["lr"] == change.get("optimizer", {"lr": 1e-3})["lr"]


def test_edited_files_and_a_stretched_schedule_are_changes_too(project):
    shutil.copytree(model_folder(), "model")
    arguments = ["optimizer.schedule=linear", "model.name=model"]
    steadyrl.train(project, arguments, quiet=True)
    (project.parent / "rewards.py").write_text("def score(completions): return [0] * len(completions)")
    shutil.copy(project.parent / "run/final/model.safetensors", "model")
    with pytest.raises(steadyrl.InputError, match=r"(?s)model.name.*rewards.0.function.*run.steps: 3 -> 6"):
        steadyrl.train(project, [*arguments, "run.steps=6"], resume=True, quiet=True)


def test_a_run_from_before_a_key_existed_resumes_with_its_default():
    train(run={"steps": 2})
    description = json.loads(Path("run/run.json").read_text())
    del description["learning_settings"]["sampling.min_p"]
    Path("run/run.json").write_text(json.dumps(description))
    with pytest.raises(steadyrl.InputError, match=r"sampling.min_p: 0.0 -> 0.1"):
        train(resume=True, sampling={"min_p": 0.1})
    assert train(resume=True).steps == 3


def test_resuming_never_throws_finished_work_away():
    train()
    before = contents("run")
    assert train(resume=True).metrics == read_lines("run/metrics.jsonl")[-1]
    assert contents("run") == before
    with pytest.raises(steadyrl.InputError, match=r"past run\.steps"):
        train(resume=True, run={"steps": 2})
    shutil.rmtree("run/checkpoints")
    with pytest.raises(steadyrl.InputError, match="its checkpoints are gone"):
        train(resume=True)
    assert metrics("run") == before[1]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("run.json", '{"format_version": 4}', "has format 4"),
        ("checkpoints/step-000003/state.json", '{"format_version": 4}', "has format 4"),
        ("checkpoints/step-000003/state.json", "{", "is damaged"),
        ("checkpoints/step-000003/model.safetensors", "", "is damaged"),
        ("checkpoints/step-000003/optimizer/__0_0.distcp", "", "is damaged"),
    ],
)
def test_damaged_or_newer_files_are_refused(file, content, message):
    train()
    Path("run", file).write_text(content)
    with pytest.raises(steadyrl.InputError, match=message):
        train(resume=True, run={"steps": 4})
    assert len(metrics("run")) == 3
