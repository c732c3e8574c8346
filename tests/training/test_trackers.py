"""The real libraries, offline. Each test reads back what was logged across a resume."""

import importlib.util
import json
from pathlib import Path

import pytest

import steadyrl
from steadyrl.training.trackers import TensorBoard
from tests.support.runs import metrics
from tests.support.tiny import ROWS, Recorder, train, varied


def train_in_two_parts(tracker):
    recorder = Recorder()
    for steps in (2, 4):
        result = train(
            data={"eval": ROWS},
            run={"steps": steps, "trackers": tracker, "shown_completions": 2},
            rewards=[{"function": varied, "name": "pass@1 (a//b)"}],
            resume=steps > 2,
            callbacks=[recorder],
        )
    assert not recorder.findings
    rewards = [(line["step"], pytest.approx(line["reward"])) for line in metrics("run")]
    return rewards, [(one.step, pytest.approx(one.reward)) for one in result.evaluations]


def test_tensorboard():
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    rewards, held_out = train_in_two_parts("tensorboard")
    events = reader.EventAccumulator("run/tensorboard").Reload()
    assert [(event.step, event.value) for event in events.Scalars("reward")] == rewards
    assert [(event.step, event.value) for event in events.Scalars("eval/reward")] == held_out
    assert b"\n    say " in events.Tensors("completions/text_summary")[0].tensor_proto.string_val[0]


@pytest.mark.slow
def test_mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    mlflow = pytest.importorskip("mlflow")
    rewards, held_out = train_in_two_parts("mlflow")
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert (run.info.status, run.data.params["batch.group_size"]) == ("FINISHED", "4")
    assert [file.path for file in client.list_artifacts(run.info.run_id, "completions")] == [
        "completions/step-000001.json"
    ]
    for name, expected in (("reward", rewards), ("rewards/pass_at_1 _a/_/b_", rewards), ("eval/reward", held_out)):
        assert [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, name)] == expected


def wandb_history(path):
    """An offline run is a LevelDB log of protobuf records: 32 KiB blocks of parts with 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            record, pending = Record.FromString(pending), b""
            if record.HasField("history"):
                yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def test_a_wandb_run_of_the_users_own_is_logged_to_and_left_open(wandb):
    own = wandb.init(name="own")
    train(run={"trackers": "wandb"})
    assert wandb.run is own and own.name == "own"
    own.log({"afterwards": 1})
    own.finish()
    wandb.teardown()
    rows = list(wandb_history(next(Path("wandb").glob("offline-run-*/*.wandb"))))
    assert [row.get("step") for row in rows] == [1, 2, 3, None]


def test_wandb(wandb, monkeypatch):
    projects, init = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **given: projects.append(given["project"]) or init(**given))
    rewards, held_out = train_in_two_parts("wandb")
    wandb.teardown()
    assert projects == ["mine"] * 2 and list(Path("run/wandb").rglob("completions*.table.json"))
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert len({path.name for path in files}) == 1, "both parts are one run"
    rows = [row for path in files for row in wandb_history(path)]
    for name, expected in (("reward", rewards), ("eval/reward", held_out)):
        assert [(row["step"], row[name]) for row in rows if name in row] == expected


def test_a_tracker_that_fails_does_not_end_the_run(monkeypatch):
    def fail(*_):
        raise ConnectionError("no route to https://me:pw@tracker")

    pytest.importorskip("tensorboard")
    monkeypatch.setattr(TensorBoard, "_log", fail)
    recorder = Recorder()
    train(run={"trackers": ["tensorboard"]}, callbacks=[recorder])
    assert len(metrics("run")) == 3
    assert recorder.messages("tracker-failed")[0].endswith("no route to https://***@tracker")


def test_a_missing_tracker_is_refused_at_the_start(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "wandb" else find(name, *rest))
    with pytest.raises(steadyrl.InputError, match="pip install wandb"):
        train(run={"trackers": ["wandb"]})
