"""`vllm.launch`, with the stand-in as the program. tests/real_vllm does the same with vLLM."""

import re
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import steadyrl
from steadyrl.inference.vllm.needs import ServerNeeds
from steadyrl.inference.vllm.process import VllmProcess
from steadyrl.model.info import read_model_info
from tests.support.processes import Command
from tests.support.runs import largest_difference, metrics
from tests.support.tiny import Recorder, make_recipe, model_folder, train


@pytest.fixture
def program():
    path = Path("vllm").absolute()
    start = f"import sys\nsys.path.insert(0, {str(Path(__file__).parents[2])!r})\n"
    path.write_text(f"#!{sys.executable}\n{start}from tests.support.vllm import main\nmain()\n")
    path.chmod(0o755)
    return str(path)


def server_ids(log):
    return list(map(int, re.findall(r"^pid (\d+)", Path(log).read_text(), re.MULTILINE)))


@pytest.mark.slow
@pytest.mark.parametrize(("lora", "route"), [(None, "/inference/v1/generate 3"), (True, "/v1/load_lora_adapter 2")])
def test_a_server_that_dies_is_started_again_and_nothing_changes(program, serve, lora, route):
    folder = model_folder(tie_word_embeddings=True)
    sections, recorder = {"model": {"name": folder, "lora": lora}}, Recorder()
    train("calm", vllm=serve(folder).url, **sections)
    Path("die-at").write_text(route)
    train(vllm={"launch": program}, callbacks=[recorder], **sections)
    assert largest_difference("calm/final", "run/final") < 1e-6
    assert "the engine has met a fault" in recorder.messages("vllm-restarted")[0]
    first, second = server_ids("run/vllm.log")
    assert not (psutil.pid_exists(first) or psutil.pid_exists(second))


@pytest.mark.slow
def test_a_server_that_shares_the_device_sleeps_while_the_learner_works(program, monkeypatch):
    start = VllmProcess.start
    monkeypatch.setattr(
        VllmProcess, "start", lambda self, *given: (start(self, *given), vars(self).update(shares_device=True))
    )
    last_routes = []

    class Watch(steadyrl.Callback):
        def on_step(self, step, metrics):
            last_routes.append(Path("run/vllm.log").read_text().split()[-1])

    train(vllm={"launch": program}, data={"train": [{"prompt": "a"}], "eval": [{"prompt": "a"}]}, callbacks=[Watch()])
    assert last_routes == ["/sleep"] * 3 and max(line["logprob_gap"] for line in metrics("run")) < 1e-4


@pytest.mark.slow
def test_kill_9_leaves_no_server_and_the_next_run_clears_its_weights(program, project, serve):
    command, log = (
        Command("train", project, f"vllm.launch={program}", "run.steps=1000"),
        project.parent / "run/vllm.log",
    )
    while command.running and not (log.exists() and "/generate" in log.read_text()):
        time.sleep(0.1)
    server = psutil.Process(*server_ids(log))
    command.signal(signal.SIGKILL)
    assert psutil.wait_procs([server], timeout=20)[1] == []
    weights = Path(re.search(r" serve (\S+)", log.read_text())[1])
    train(overrides=["run.steps=1"], vllm=serve().url)
    assert not weights.exists()


@pytest.mark.slow
def test_a_server_that_cannot_start_is_quoted(program):
    with pytest.raises(steadyrl.RunError, match=r"(?s)unrecognized arguments: --no-such-flag.*vllm\.log"):
        train(vllm={"launch": program, "args": "--no-such-flag"})


def test_a_missing_program_is_named_before_the_weights_load():
    with pytest.raises(steadyrl.InputError, match="finds no program at no-such-vllm"):
        train(vllm={"launch": "no-such-vllm"})


def on_four_gpus(monkeypatch, program, ranks=1, **settings):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (60, 80))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setenv("RANK", "0")
    recipe = make_recipe(vllm={"launch": program, **settings}, run={"devices": ranks}, model={"lora": {"rank": 40}})
    return VllmProcess(
        ServerNeeds(recipe, read_model_info(recipe.model), "bfloat16", lambda tokens: None), torch.device("cuda")
    )


@pytest.mark.parametrize(
    ("ranks", "devices", "flags", "visible"),
    [
        (1, [], "--enable-sleep-mode --gpu-memory-utilization 0.64", "4"),
        (2, [2, 3], "--max-lora-rank 64 --tensor-parallel-size 2", "6,7"),
    ],
)
def test_the_command_for_gpus(monkeypatch, program, ranks, devices, flags, visible):
    process = on_four_gpus(monkeypatch, program, ranks, devices=devices)
    command, variables = " ".join(process._command("base")), process._variables()
    assert command.endswith(flags) and "--dtype bfloat16" in command and "--host 127.0.0.1" in command
    assert variables["CUDA_VISIBLE_DEVICES"] == visible and "RANK" not in variables


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"ranks": 2}, "Give vLLM others"),
        ({"devices": [4]}, "torch finds 4"),
        ({"sample_ahead": True}, "a GPU of its own"),
    ],
)
def test_gpus_that_cannot_be_shared_are_refused(monkeypatch, program, settings, said):
    with pytest.raises(steadyrl.InputError, match=said):
        on_four_gpus(monkeypatch, program, **settings)
