import gc
import json
import logging
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import steadyrl
from steadyrl.core.algorithm import PRESETS
from steadyrl.core.recipe_file import load_recipe
from tests.support.runs import largest_difference, metrics, read_lines
from tests.support.tiny import ROWS, Recorder, model_folder, train, varied

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("tasks", "prompts", "group", "updates"), [(1, 1, 4, 1), (1, 8, 4, 6), (2, 1, 3, 2), (3, 8, 2, 4), (5, 3, 5, 4)]
)
def test_the_plan_is_what_happens(tasks, prompts, group, updates, monkeypatch):
    stepped, scored, recorder = [], [], Recorder()
    step = torch.optim.AdamW.step
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: stepped.append(step(self)))

    def reward(prompts, completion_ids):
        scored.append(prompts)
        return varied(completion_ids)

    batch = {"prompts_per_step": prompts, "group_size": group, "updates_per_step": updates}
    train(data=ROWS[:tasks], rewards=[reward], batch=batch, callbacks=[recorder])

    plan, distinct = recorder.plan, min(tasks, prompts)
    assert (plan.steps, plan.prompts_per_step, plan.rollouts_per_step) == (3, distinct, distinct * group)
    assert [sorted(map(step.count, set(step))) for step in scored] == [[group] * distinct] * 3
    assert {prompt for step in scored for prompt in step} == {row["prompt"] for row in ROWS[:tasks]}
    assert len(stepped) == plan.total_updates == 3 * updates
    assert [(m["step"], m["rollouts"], m["updates"]) for m in metrics("run")] == [
        (s, distinct * group, updates) for s in (1, 2, 3)
    ]
    assert bool(recorder.messages("small-dataset")) == (prompts > tasks)
    assert largest_difference("run/final", model_folder()) > 0


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_learns(preset):
    def reward(completion_ids):
        return [sum(token >= 30 for token in ids) / 4 for ids in completion_ids]

    sizes = {"batch": {"group_size": 8}, "sampling": {"max_new_tokens": 4}, "run": {"steps": 15}}
    train(rewards=[reward], algorithm={"preset": preset, "overlong_penalty": 0}, optimizer={"lr": 1e-2}, **sizes)
    first, *_, last = metrics("run")
    assert first["reward"] < 0.55 and last["reward"] > 0.8
    assert last["greedy_rollouts"] == (2 if preset == "remax" else 0)


@pytest.mark.parametrize(
    "memory",
    [
        {"update_micro_batch": 1, "experience_micro_batch": 3, "sampling_batch": 3},
        {"update_micro_batch": 3, "experience_micro_batch": 1, "gradient_checkpointing": True},
        {"share_prefix": False},
    ],
)
def test_memory_settings_change_neither_the_weights_nor_the_log(memory):
    sections = {"model": {"dtype": "float64"}, "algorithm": {"kl_coef": 0.1}, "batch": {"updates_per_step": 3}}
    train("whole", **sections)
    train("split", memory=memory, **sections)
    assert largest_difference("whole/final", "split/final") < 1e-3 * largest_difference("whole/final", model_folder())
    for whole, split in zip(metrics("whole"), metrics("split"), strict=True):
        assert split == pytest.approx(whole, rel=1e-4, abs=1e-5)


def test_the_seed_decides_the_run():
    for output, seed in (("a", 0), ("b", 0), ("c", 1)):
        train(output, run={"seed": seed})
    tokens = [
        [line["turns"][0]["sampled_ids"] for line in read_lines(f"{run}/episodes/step-000001.jsonl")] for run in "abc"
    ]
    assert tokens[0] == tokens[1] != tokens[2]


def test_the_run_folder(project):
    subprocess.run(
        "git init -q && git -c user.name=t -c user.email=t@t commit -q --allow-empty -m t",
        shell=True,
        cwd=project.parent,
        check=True,
    )
    result = steadyrl.train(project, ["algorithm.preset=gspo"], quiet=True)
    folder = project.parent / "run"
    assert (result.folder, result.final, result.metrics["step"]) == (folder, folder / "final", 3)

    description = json.loads((folder / "run.json").read_text())
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project.parent, text=True).strip()
    assert (description["format_version"], description["git_commit"]) == (3, commit)
    assert description["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert load_recipe(folder / "recipe.yaml") == load_recipe(project, ["algorithm.preset=gspo"])
    assert "clip_high: 0.0004" in (folder / "recipe.yaml").read_text()

    line, episodes = read_lines(folder / "metrics.jsonl")[1], read_lines(folder / "episodes/step-000002.jsonl")
    assert line["reward"] == pytest.approx(sum(episode["reward"] for episode in episodes) / 8)
    assert line["completion_tokens"] == sum(len(episode["turns"][0]["sampled_ids"]) for episode in episodes)
    assert line["logprob_gap"] < 1e-4 and line["step_seconds"] > 0
    manual = (CHECKOUT / "docs/metrics.md").read_text()
    assert [name for name in line if f"`{name.replace('score', 'NAME') if '/' in name else name}`" not in manual] == []

    model, tokenizer = AutoModelForCausalLM.from_pretrained(result.final), AutoTokenizer.from_pretrained(result.final)
    assert model.config._attn_implementation == "sdpa"
    assert model.generate(**tokenizer("a", return_tensors="pt"), max_new_tokens=1).shape == (1, 3)


def test_an_existing_folder_is_never_overwritten():
    train()
    before = metrics("run")
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("mine")
    for output, resume in (("run", False), ("notes", False), ("notes", True), ("notes/mine.txt", False)):
        with pytest.raises(steadyrl.InputError, match=r"already exists|is a file"):
            train(output, resume=resume)
    assert metrics("run") == before
    assert [path.name for path in Path("notes").iterdir()] == ["mine.txt"]


def test_without_an_output_each_run_gets_a_folder_of_its_own(tmp_path):
    first, second = (train(None, run={"steps": 1}).folder for _ in range(2))
    assert first != second and first.parent == tmp_path / "runs"


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"data": [*ROWS, {"prompt": "a" * 300}]}, "row 6: the prompt is too long, at 317 tokens. The limit is 248"),
        ({"data": {"max_prompt_tokens": 23}}, "row 3: the prompt is too long"),
        ({"data": {"eval": [{"prompt": "a" * 300}]}}, "data.eval row 1: the prompt is too long"),
        ({"data": {"max_prompt_tokens": 3, "overlong": "drop"}}, "Every row is too long"),
        ({"sampling": {"max_new_tokens": 256}}, "fills the model's context"),
        ({"rewards": ["absent.py:score"]}, "does not exist"),
        ({"callbacks": [Recorder]}, "Pass an instance"),
        ({"model": {"lora": object()}}, "model.lora is of type object, but should hold"),
        ({"eval": {"every": 2}}, "Set data.eval"),
        ({"model": {"device": "cuda:99"}}, "no such device"),
        ({}, "Cannot load the weights"),
    ],
)
def test_mistakes_are_refused_before_the_weights_load_and_leave_no_folder(sections, message):
    shutil.copytree(model_folder(), "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(steadyrl.InputError, match=message):
        train(overrides=["model.name=weightless"], **sections)
    assert not Path("run").exists()


def test_dropped_rows_are_counted_and_the_rest_train():
    recorder = Recorder()
    train(data={"max_prompt_tokens": 22, "overlong": "drop"}, callbacks=[recorder])
    assert (recorder.plan.tasks, metrics("run")[0]["rollouts"]) == (1, 4)
    assert "Dropped 4 rows of 5" in recorder.messages("rows-dropped")[0]


def test_data_may_be_a_dataset():
    datasets = pytest.importorskip("datasets")
    train("list")
    train("dataset", data=datasets.Dataset.from_list(ROWS))
    chats = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS])
    train("frame", data=chats.to_pandas())
    rewards = [[line["reward"] for line in metrics(run)] for run in ("list", "dataset", "frame")]
    assert rewards[0] == rewards[1] == rewards[2]


def test_dropout_is_off_so_that_the_ratio_is_one_and_the_kl_zero():
    folder = model_folder("gpt2", attn_pdrop=0.5, resid_pdrop=0.5, embd_pdrop=0.5)
    algorithm = {"kl_coef": 0.1, "clip_low": 1e-3}
    sections = {"optimizer": {"lr": 0}, "batch": {"epochs_per_step": 2}, "memory": {"gradient_checkpointing": True}}
    train(model={"name": folder}, algorithm=algorithm, sampling={"temperature": 0.5}, **sections)
    for line in metrics("run"):
        assert line["logprob_gap"] < 1e-4 and abs(line["kl"]) < 1e-8
        assert line["clip_low_share"] == line["clip_high_share"] == 0


def test_groups_without_signal_show_although_the_batch_has_a_spread():
    recorder = Recorder()
    train(rewards=[lambda completions: [1.0] * 4 + [0.0] * 4], callbacks=[recorder])
    line = metrics("run")[0]
    assert (line["reward_std"], line["no_signal_share"], line["groups_all_right"], line["groups_all_wrong"]) == (
        0.5,
        1,
        1,
        1,
    )
    assert recorder.messages("no-signal")
    assert largest_difference("run/final", model_folder()) == 0


def test_unscored_rollouts_are_counted_and_a_step_of_them_is_skipped():
    results = iter([[1, None, 0, float("nan"), None, None, None, None], [None] * 8])
    train(rewards=[lambda completions: next(results)], run={"steps": 2})
    assert [(m["reward"], m["rollouts_unscored"], m["updates"]) for m in metrics("run")] == [(0.5, 6, 1), (None, 8, 0)]
    assert [(line["step"], line["rule"]) for line in read_lines("run/findings.jsonl")] == [(2, "nothing-scored")]


def test_callbacks_hear_each_event_in_order():
    events = []

    class Listener(steadyrl.Callback):
        def on_rollouts(self, step, groups):
            events.append(f"rollouts {step}: {len(groups)} x {len(groups[0].episodes)}")

        def on_step(self, step, metrics):
            events.append(f"step {metrics['step']}")

        def on_checkpoint(self, step, path):
            events.append(f"checkpoint {json.loads((path / 'state.json').read_text())['step']}")

        def on_end(self, result):
            events.append(f"end {result.steps}")

    train(run={"steps": 2}, callbacks=[Listener()])
    assert events == ["rollouts 1: 2 x 4", "step 1", "rollouts 2: 2 x 4", "step 2", "checkpoint 2", "end 2"]


@pytest.mark.slow
def test_nothing_piles_up_over_500_steps(request):
    logging.disable(logging.INFO)  # pytest keeps every log record
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    alive = {}

    class Census(steadyrl.Callback):
        def on_step(self, step, metrics):
            if step in (100, 500):
                gc.collect()
                alive[step] = Counter(map(type, gc.get_objects()))

    train(run={"steps": 500}, sampling={"max_new_tokens": 2}, algorithm={"kl_coef": 0.1}, callbacks=[Census()])
    growth = alive[500] - alive[100]
    assert growth.total() < 400, f"fewer than one object a step: {growth.most_common(5)}"
    assert growth[torch.Tensor] == 0


def test_every_public_name_resolves():
    assert [getattr(steadyrl, name).__name__ for name in steadyrl.__all__] == steadyrl.__all__
