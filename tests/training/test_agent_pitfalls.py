"""Ways in which a run with an environment could go wrong and say nothing."""

import json
from pathlib import Path

import pytest

import steadyrl
from steadyrl import Observation
from tests.support.envs import stage, templated_model
from tests.support.tiny import Recorder, train


@pytest.mark.parametrize(("failures", "shift"), [(7, 0), (3, -1)])
def test_best_is_not_an_evaluation_that_gained_by_its_failures(failures, shift):
    class Steps(steadyrl.Callback):
        done = 0

        def on_step(self, step, metrics):
            Steps.done = step

    class Fickle:
        def reset(self, task, seed):
            self.number = task["number"]
            return "a"

        def step(self, reply):
            if Steps.done == 2 and 0 <= self.number < failures:
                raise OSError("gone")
            return Observation(reward=shift + (self.number > 0), done=True)

    data = {"train": [{"prompt": "a", "number": -1}], "eval": [{"prompt": "a", "number": n} for n in range(8)]}
    result = train(overrides=["run.steps=2", "eval.every=1"], env=Fickle, data=data, rewards=[], callbacks=[Steps()])
    assert [one.reward for one in result.evaluations[1:]] == [7 / 8 + shift, 1 + shift]
    assert Path("run/best").resolve().name == "step-000001"


def test_the_model_reads_what_a_log_masks(monkeypatch):
    monkeypatch.setenv("SORT_KEY", "abcd1234")

    def hint():
        return "by abcd1234"

    recorder, data = Recorder(), {"train": [{"prompt": "a"}], "eval": [{"prompt": "a"}]}
    sections = {"env": {"tools": [hint], "max_turns": 2}, "sampling": {"constraint": {"regex": r"hint\(\)"}}}
    train(
        overrides=["run.steps=1"],
        model={"name": templated_model("smollm2")},
        data=data,
        callbacks=[recorder],
        **sections,
    )
    assert "by abcd1234" in recorder.groups[0][0].episodes[0].turns[1].prompt.text
    assert not any("abcd1234" in path.read_text() for path in Path("run").rglob("*.jsonl"))
    logged = json.loads(Path("run/episodes/step-000001.jsonl").read_text().splitlines()[0])
    assert (
        logged["play"]["exchanges"][0]["observation"] == "Result: by $SORT_KEY"
        and logged["turns"][1]["prompt_ids"] == []
    )


class Idle:
    def reset(self, task, seed):
        return "a"

    def step(self, reply):
        return Observation(done=True)


def write_tasks(**files):
    Path("tasks").mkdir()
    for name, text in files.items():
        Path("tasks", name.replace("_", ".")).write_text(text)


@pytest.mark.parametrize("env", [Idle, None])
def test_a_folder_gives_its_yaml_and_its_json_tasks_and_names_what_it_leaves(env):
    write_tasks(
        a_yaml="prompt: one",
        b_json='{\n"prompt": "two", "config": [{"a": 1}]\n}',
        c_jsonl='{"prompt": "three"}\n',
        d_json='{"name": "x"}',
    )
    with stage(env, data="tasks", rewards=[lambda completion: 0]) as on:
        assert [(task.columns["id"], task.prompt) for task in on.setup.tasks] == [
            ("a", "one"),
            ("b", "two"),
            ("c", "three"),
        ]
        assert "d.json" in on.recorder.messages("files-not-tasks")[0]


@pytest.mark.parametrize(
    ("files", "rule"),
    [
        ({"a_json": '{"goal": "one"}', "compose_yml": "name: vm"}, "task-without-prompt"),
        ({"a_jsonl": '{"prompt": "one"}', "c_jsonl": '{"prompt": "one"}', "b_csv": "prompt\ntwo"}, "files-not-tasks"),
    ],
)
def test_a_file_that_may_be_misread_in_a_folder_is_named(files, rule):
    write_tasks(**files)
    with stage(Idle, data="tasks") as on:
        assert on.recorder.messages(rule)


def test_a_damaged_json_task_is_an_error():
    write_tasks(a_yaml="prompt: one", b_json='{"instruction": "two",')
    with pytest.raises(steadyrl.InputError, match=r"b\.json"), stage(Idle, data="tasks"):
        pass


def test_tasks_are_picked_by_id_in_a_run_and_in_check():
    write_tasks(a_yaml="prompt: one", b_json='{"id": 7, "prompt": "two"}', c_yaml="prompt: three")
    with stage(Idle, data={"train": "tasks", "task_ids": ["c", 7]}) as on:
        assert [task.prompt for task in on.setup.tasks] == ["two", "three"]
    with pytest.raises(steadyrl.InputError, match="no task of"), stage(Idle, data={"train": "tasks", "task_ids": "z"}):
        pass
    Path("recipe.yaml").write_text("model: m\ndata: {train: tasks}\nenv: env.py\nbatch: {prompts_per_step: 8}")
    assert steadyrl.check("recipe.yaml").plan["prompts_per_step"] == 3
    assert steadyrl.check("recipe.yaml", ["data.task_ids=[a, c]"]).plan["prompts_per_step"] == 2


def test_a_milestone_that_nothing_evaluates_is_pointed_out():
    with stage(Idle, {"prompt": "a", "milestones": [{"name": "saved", "check": "file", "path": "x"}]}) as on:
        assert "`check`" in on.recorder.messages("milestone-not-evaluated")[0]
    with (
        pytest.raises(steadyrl.InputError, match="Give it a pattern"),
        stage("gymnasium:FrozenLake-v1", {"milestones": ["won"]}),
    ):
        pass


def test_callbacks_get_the_model_and_each_group_and_a_misnamed_event_is_warned_of():
    events = []

    class Hooks(Recorder):
        def on_model_loaded(self, model, tokenizer):
            events.append(type(model).__name__)

        def on_before_collect(self, step, task):
            events.append((step, task.index))

        def on_step_end(self): ...

    train(overrides=["run.steps=1"], callbacks=[hooks := Hooks()])
    assert events == ["LlamaForCausalLM", *((1, group.task.index) for group in hooks.groups[0])]
    (finding,) = (one for one in hooks.findings if one.rule == "unknown-event")
    assert "on_step_end" in finding.message and finding.fix == "Did you mean on_step?"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_two_choices_do_not_cancel_in_the_comparison_with_trl(seed):
    sections = {
        "sampling": {"max_new_tokens": 2, "constraint": {"regex": "[ab]"}},
        "batch": {"group_size": 4},
        "run": {"seed": seed},
    }
    sections |= {"model": templated_model("smollm2"), "data": [{"prompt": "a"}], "rewards": [lambda completion: 0]}
    assert [check for check in steadyrl.verify(against="trl", **sections).checks if not check.ok] == []
