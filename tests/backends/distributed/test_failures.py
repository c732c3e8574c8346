"""A rank that fails ends the job with the cause. No launcher helps here, as none would across nodes."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

import steadyrl
from steadyrl.backends.distributed import heartbeat
from tests.support.processes import Command
from tests.support.ranks import Job
from tests.support.runs import largest_difference, metrics
from tests.support.tiny import train

SETTINGS = ["run.steps=4", "run.save_every=2", "model.dtype=float64", "model.device=cpu", "optimizer.eps=1e-4"]


def sabotage(rank, method, fault, call=4):
    def install():
        from steadyrl.backends.distributed.worker import Worker

        heartbeat.SILENCE_SECONDS, heartbeat.SUSPICION_SECONDS, heartbeat.GRACE_SECONDS = 5, 1.5, 3
        calls, real = [], getattr(Worker, method)

        def faulty(*arguments):
            if method != "sample" or arguments[1]:  # of a step's many calls to sample, only the first has requests
                calls.append(None)
            if len(calls) == call and os.environ["RANK"] == str(rank):
                os.kill(os.getpid(), fault) if isinstance(fault, int) else fault()
            return real(*arguments)

        faulty.__name__ = method
        setattr(Worker, method, faulty)

    return install


def divide_by_zero():
    return 1 / 0


def saved(run):
    return max(int(path.name[5:]) for path in Path(run, "checkpoints").glob("step-*"))


@pytest.mark.parametrize(
    ("rank", "method", "fault", "shard", "said", "saved_step"),
    [
        (1, "sample", divide_by_zero, True, "failed: ZeroDivisionError", 3),
        (1, "backward", divide_by_zero, False, "failed: ZeroDivisionError", 3),
        (1, "backward", divide_by_zero, True, "failed: ZeroDivisionError", 2),
        (1, "share_of_norm", signal.SIGKILL, False, "has stopped answering", 3),
        (2, "backward", signal.SIGKILL, True, "has stopped answering", 2),
        (0, "sample", signal.SIGKILL, False, "has stopped answering", 2),
        (1, "sample", signal.SIGSTOP, False, "has stopped answering", 3),
        (2, "share_of_norm", signal.SIGSTOP, False, "has stopped answering", 3),
        (1, "backward", signal.SIGSTOP, True, "has stopped answering", 2),
    ],
)
@pytest.mark.slow
def test_the_job_ends_with_the_cause_and_resumes(project, rank, method, fault, shard, said, saved_step):
    job = Job(3, "train", project, *SETTINGS, f"memory.shard={shard}", first=sabotage(rank, method, fault))
    survivors = [one for number, one in enumerate(job.ranks) if number != rank or callable(fault)]
    assert [one.wait(60) for one in survivors] == [1] * len(survivors), job.output
    job.wait(0)
    for one in survivors:
        assert f"error: Rank {rank} on " in one.output and said in one.output
        assert "Traceback" not in one.output
    assert saved(project.parent / "run") == saved_step

    assert Command("train", project, *SETTINGS, "--resume").wait() == 0
    assert Command("train", project, *SETTINGS, "run.output=whole").wait() == 0
    assert largest_difference("whole/final", project.parent / "run/final") < 1e-6
    assert [line["reward"] for line in metrics("whole")] == [line["reward"] for line in metrics(project.parent / "run")]


@pytest.mark.slow
def test_a_frozen_follower_of_devices_is_ended_and_the_last_step_saved(monkeypatch):
    monkeypatch.setattr(heartbeat, "SILENCE_SECONDS", 3)
    before = set(psutil.Process().children())

    class Freeze(steadyrl.Callback):
        def on_step(self, step, metrics):
            for follower in set(psutil.Process().children()) - before if step == 2 else ():
                follower.suspend()

    with pytest.raises(steadyrl.RunError, match=r"(?s)Rank 1 .* has stopped answering.*Step 2 is saved"):
        train(overrides=["run.devices=2", "model.device=cpu"], callbacks=[Freeze()])
    assert set(psutil.Process().children()) <= before


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("is_sound", [True, False])
def test_verify_compares_the_devices_with_one(project, shard, is_sound):
    def spoil():
        from steadyrl.backends.distributed.worker import Worker

        real = Worker.backward

        def backward(worker, samples, *others):
            done = real(worker, samples, *others)
            for weight in worker.policy.trainable().values():
                if weight.grad is not None and os.environ["RANK"] == "1":
                    weight.grad *= 2
            return done

        Worker.backward = backward

    job = Job(
        2, "verify", project, "--json", "model.device=cpu", f"memory.shard={shard}", first=None if is_sound else spoil
    )
    assert job.wait() == [int(not is_sound)] * 2, job.output
    checks = json.loads(job.ranks[0].output[job.ranks[0].output.index("{") :])["checks"]
    assert [one["name"] for one in checks if not one["ok"]] == ["devices-gradient"] * (not is_sound)
    assert sum(one["name"].startswith("devices-") for one in checks) == 3


@pytest.mark.parametrize(
    ("rank", "method", "saved_step"), [(0, "sample", 2), (1, "sample", 2), (0, "backward", 3), (1, "backward", 3)]
)
@pytest.mark.slow
def test_a_signal_to_any_rank_saves_and_stops_them_all(project, rank, method, saved_step):
    first = sabotage(rank, method, signal.SIGTERM, call=3)
    job = Job(2, "train", project, *SETTINGS, "run.save_every=0", "memory.shard=true", first=first)
    assert job.wait() == [143, 143], job.output
    assert saved(project.parent / "run") == saved_step


@pytest.mark.slow
def test_bad_input_ends_every_rank_and_json_comes_from_one(project):
    job = Job(2, "train", project, "data.train=missing.jsonl")
    assert job.wait() == [2, 2]
    assert "missing.jsonl" in job.ranks[0].output
    job = Job(2, "train", project, "--json", "model.device=cpu")
    assert job.wait() == [0, 0]
    assert json.loads("{" + job.ranks[0].output.partition("\n{")[2])["steps"] == 3
    assert "{" not in job.ranks[1].output and "step" not in job.ranks[1].output
