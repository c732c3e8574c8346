"""Training against a real vLLM on the CPU. `make test-vllm` builds it and runs these, with SmolLM2-135M."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
import transformers

import steadyrl
from tests.support.runs import metrics
from tests.support.servers import free_port, is_listening
from tests.support.tiny import Recorder

PROGRAM = os.environ.get("STEADYRL_VLLM")
EXAMPLES = Path(__file__).parents[2] / "examples"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PROGRAM, reason="run `make test-vllm`")]


def train(example, *overrides, recorder=None):
    before = set(psutil.Process().children(recursive=True))
    overrides = [f"vllm.launch={PROGRAM}", "run.output=run", *overrides]
    result = steadyrl.train(EXAMPLES / f"{example}.yaml", overrides, callbacks=[recorder or Recorder()], quiet=True)
    assert set(psutil.Process().children(recursive=True)) <= before
    return result


def gaps():
    return [line["logprob_gap_mean"] for line in metrics("run")]


def test_the_quickstart_reaches_its_reward():
    result = train("quickstart")
    assert result.evaluations[-1].reward >= 0.7 and max(gaps()) < 0.01


def test_an_adapter_with_an_agent_and_stop_strings():
    small = ["run.steps=3", "batch.prompts_per_step=2", "data.eval=null", "env.workers=4", "sampling.stop_strings=:"]
    train("agent", "model.lora=true", "optimizer.lr=1e-3", *small)
    assert max(gaps()) < 0.01 and any(line["grad_norm"] for line in metrics("run")[:-1])


def test_a_teacher_on_a_server_teaches_what_a_local_one_does():
    teacher, port = "HuggingFaceTB/SmolLM2-360M-Instruct", free_port()
    flags = ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", "--enable-scale-out", "--enforce-eager"]
    small = ["run.steps=2", "batch.prompts_per_step=2", "data.eval=null"]
    variables = os.environ | {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    variables |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with subprocess.Popen([PROGRAM, "serve", teacher, *flags], env=variables, start_new_session=True) as server:
        try:
            while server.poll() is None and not is_listening(port):
                time.sleep(1)
            for name, overrides in {"served": [f"teacher.server=127.0.0.1:{port}"], "local": []}.items():
                steadyrl.train(EXAMPLES / "teacher.yaml", [*small, *overrides, f"run.output={name}"], quiet=True)
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    for served, local in zip(metrics("served"), metrics("local"), strict=True):
        assert served["teacher_kl"] == pytest.approx(local["teacher_kl"], abs=1e-3)


def test_an_untied_model_samples_ahead_and_survives_a_killed_server():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM)
    model.lm_head.weight, model.config.tie_word_embeddings = torch.nn.Parameter(model.lm_head.weight.clone()), False
    model.save_pretrained("untied")
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained("untied")

    class Killer(Recorder):
        def on_step(self, step, metrics):
            for child in psutil.Process().children(recursive=True) if step == 2 else ():
                if "serve" in child.cmdline():
                    child.kill()

    recorder = Killer()
    train(
        "quickstart",
        "model.name=./untied",
        "vllm.sample_ahead=true",
        "run.steps=4",
        "data.eval=null",
        recorder=recorder,
    )
    assert [line["stale_steps"] for line in metrics("run")] == [0, 1, 1, 1] and gaps()[0] < 0.01
    assert len(recorder.messages("vllm-restarted")) == 1
