"""Run folders that were copied, edited or damaged, small containers, threads, and stops on request."""

import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import steadyrl
from steadyrl.core import container
from steadyrl.learning import micro_batches
from steadyrl.model.cpu import host
from tests.support.runs import largest_difference, metrics
from tests.support.tiny import ROWS, Recorder, model_folder, train, varied

TWO, FOUR = ["run.steps=2"], ["run.steps=4"]


def test_a_copy_that_followed_links_resumes():
    sections = {"data": {"train": ROWS, "eval": ROWS}, "eval": {"every": 1}}
    train("whole", FOUR, **sections)
    train("first", TWO, **sections)
    shutil.copytree("first", "copy", symlinks=False)
    train("copy", FOUR, resume=True, **sections)
    assert largest_difference("whole/final", "copy/final") == 0
    assert Path("copy/best").resolve().name == Path("whole/best").resolve().name


def overwrite(path, size_bytes):
    with Path(path).open("r+b") as file:
        file.seek(Path(path).stat().st_size * 7 // 11)
        file.write(bytes(size_bytes))


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("chat_template.jinja", lambda path: path.write_text(path.read_text() + " ")),
        ("config.json", lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | {"rms_norm_eps": 0.1}))),
        ("generation_config.json", lambda path: path.write_text('{"eos_token_id": 5}')),
        ("model.safetensors", lambda path: overwrite(path, 4)),
    ],
)
def test_any_edit_to_a_local_model_is_named_on_resuming(name, edit):
    model = {"name": shutil.copytree(model_folder(), "model")}
    train(overrides=TWO, model=model)
    edit(Path("model", name))
    with pytest.raises(steadyrl.InputError, match=f"model.name/{name}: its content has changed"):
        train(model=model, resume=True)


@pytest.mark.parametrize("pattern", ["model.safetensors", "optimizer/*.distcp"])
def test_zeros_inside_a_checkpoint_are_found(pattern):
    train(overrides=[*TWO, "run.save_every=1"])
    overwrite(next(Path("run/checkpoints/step-000002").glob(pattern)), 64)
    with pytest.raises(steadyrl.InputError, match=r"is not as it was written.*step-000002 to go on from step 1"):
        train(resume=True)


def test_a_damaged_index_of_the_optimiser_is_named():
    train(overrides=TWO)
    Path("run/checkpoints/step-000002/optimizer/.metadata").write_bytes(b"")
    with pytest.raises(steadyrl.InputError, match="step-000002 is damaged"):
        train(resume=True)


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("sampling.stop", "sampling.stop_strings"),
        ("optimizer.warmup_ratio", "optimizer.warmup_share"),
        ("optimizer.epsilon", "optimizer.eps"),
        ("model.lora.dropout", "model.lora.options.lora_dropout"),
        ("sampling.temprature", "sampling.temperature"),
        ("sampling.typical", "The keys here are"),
        ("run.name", "The keys here are"),
    ],
)
def test_a_hint_names_the_key_that_was_meant_or_none(typed, hint):
    with pytest.raises(steadyrl.InputError, match=f"unknown key {typed}. (Did you mean )?{hint}"):
        train(overrides=[f"{typed}=1"])


def test_a_missing_log_is_named_and_hides_no_change():
    train(overrides=TWO)
    Path("run/metrics.jsonl").unlink()
    with pytest.raises(steadyrl.InputError, match=r"optimizer\.lr"):
        train(overrides=["optimizer.lr=1"], resume=True)
    recorder = Recorder()
    train(overrides=TWO, resume=True, callbacks=[recorder])
    assert [finding.rule for finding in recorder.findings] == ["metrics-missing"]


@pytest.mark.parametrize("content", ["{", '{"format_version": 2}', None])
def test_a_damaged_description_costs_no_checkpoint(content):
    train("whole")
    train(overrides=TWO)
    Path("run/run.json").unlink() if content is None else Path("run/run.json").write_text(content)
    with pytest.raises(steadyrl.InputError, match="add --allow-changes to write it anew") as raised:
        train(resume=True)
    assert "remove" not in str(raised.value)
    train(resume=True, allow_changes=True)
    assert largest_difference("whole/final", "run/final") == 0


def test_onednn_out_of_memory_halves_the_batch(monkeypatch):
    losses, recorder = micro_batches.token_losses, Recorder()

    def cramped(inputs, algorithm):
        if len(inputs.lengths) > 2:
            raise RuntimeError("could not create a primitive")
        return losses(inputs, algorithm)

    monkeypatch.setattr(micro_batches, "token_losses", cramped)
    train(callbacks=[recorder])
    assert recorder.messages("out-of-memory")


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/pod/box", {"pod/memory.max": "1000000", "pod/box/memory.max": "max", "pod/box/cpu.max": "150000 100000"}),
        (
            "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n1:name=systemd:/",
            {
                "memory/memory.limit_in_bytes": "1000000",
                "cpu/cpu.cfs_quota_us": "200000",
                "cpu/cpu.cfs_period_us": "100000",
            },
        ),
    ],
    ids=["cgroups 2", "cgroups 1"],
)
def test_a_containers_limits_count(own, files, monkeypatch, request):
    for name, text in files.items():
        Path("cgroup", name).parent.mkdir(parents=True, exist_ok=True)
        Path("cgroup", name).write_text(text + "\n")
    Path("own").write_text(own)
    monkeypatch.setattr(container, "CGROUPS", Path("cgroup"))
    monkeypatch.setattr(container, "OWN_CGROUPS", Path("own"))
    monkeypatch.delenv("OMP_NUM_THREADS")
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(8)
    host.respect_core_limit()
    assert (host.host_bytes(), torch.get_num_threads()) == (1_000_000, 2)


@pytest.mark.parametrize("hang", [lambda: threading.Event().wait(), lambda: [time.sleep(0.01) for _ in iter(int, 1)]])
def test_a_reward_has_its_deadline_off_the_main_thread(hang):
    rewards = [{"function": lambda completions, **_: hang(), "timeout_seconds": 0.1}]
    with ThreadPoolExecutor() as pool, pytest.raises(steadyrl.RunError, match=r"timed out after 0\.1 s"):
        pool.submit(train, rewards=rewards).result()


class Enough(steadyrl.Callback):
    def __init__(self, by_file):
        self.by_file = by_file

    def on_step(self, step, metrics):
        if step == 2 and self.by_file:
            Path("run/STOP").touch()
        elif step == 2:
            raise steadyrl.StopTraining


@pytest.mark.slow
@pytest.mark.parametrize(("trainer", "by_file"), [("steadyrl", False), ("steadyrl", True), ("trl", False)])
def test_a_run_that_is_asked_to_stop_writes_final_and_can_go_on(trainer, by_file):
    sections = {"run": {"trainer": trainer}, "data": {"train": ROWS, "eval": ROWS}}
    train("two", TWO, **sections)
    train("four", FOUR, **sections)
    result = train(overrides=FOUR, callbacks=[Enough(by_file)], **sections)
    assert (result.steps, result.evaluations[-1].step, largest_difference("two/final", result.final)) == (2, 2, 0)
    assert largest_difference("four/final", train(overrides=FOUR, resume=True, **sections).final) == 0


def test_pass_at_k_can_follow_one_reward_and_warns_if_it_is_out_of_reach(capsys):
    rewards = [
        {"function": lambda completion: 1.0, "name": "right"},
        {"function": lambda completion: 0.5, "name": "tidy"},
    ]
    sections = {"model": str(model_folder()), "data": {"train": ROWS, "eval": ROWS}, "rewards": rewards}
    sections["sampling"] = {"max_new_tokens": 2}
    assert steadyrl.evaluate(**sections).pass_at == {1: 0} and "eval.pass_on" in capsys.readouterr().err
    assert steadyrl.evaluate(**sections, eval={"pass_on": "right"}).pass_at == {1: 1} and not capsys.readouterr().err
    assert steadyrl.evaluate(**sections, eval={"pass_on": "tidy"}).pass_at == {1: 0}
    with pytest.raises(steadyrl.InputError, match="Did you mean right"):
        steadyrl.evaluate(**sections, eval={"pass_on": "rihgt"})


def test_the_warm_up_can_be_a_share_of_the_run():
    train(overrides=["run.steps=5", "optimizer.warmup_share=0.5"])
    assert [line["lr"] for line in metrics("run")] == pytest.approx([1e-3 / 3, 2e-3 / 3, 1e-3, 1e-3, 1e-3])


def test_rewards_can_have_messages_for_text_rows():
    given = []
    reward = [lambda prompts, completions, **_: given.append((prompts[0], completions[0])) or [0] * len(prompts)]
    train(
        overrides=["run.steps=1"], data={"train": ROWS[:1], "as_messages": True, "system_prompt": "be"}, rewards=reward
    )
    ((prompt, completion),) = given
    assert prompt == [{"role": "system", "content": "be"}, {"role": "user", "content": "say a"}]
    assert [message["role"] for message in completion] == ["assistant"]


def test_the_terminal_shows_the_prompts_end_and_sample_completions(capsys):
    recorder, run = Recorder(), {"steps": 3, "shown_prompt_characters": 50, "shown_completions": 2, "show_every": 3}
    sections = {"data": [{"prompt": "x" * 100 + "why?"}], "rewards": [varied], "sampling": {"max_new_tokens": 6}}
    steadyrl.train(model=str(model_folder()), run=run, callbacks=[recorder], **sections)
    shown = capsys.readouterr().out
    assert "xxxwhy?\nassistant:" in shown and "x" * 100 + "why?\nassistant:" not in shown
    rewards = [[episode.reward for episode in recorder.groups[step][0].episodes] for step in (0, 2)]
    expected = [f"[reward {pick(values):.2f}]" for values in rewards for pick in (max, min)]
    assert [line.strip() for line in shown.splitlines() if "[reward" in line] == expected
