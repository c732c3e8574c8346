"""What a GPU can change. `make gpu-check` runs these there, and those that need no CUDA also run on a CPU."""

import gc
import itertools

import pytest
import torch

import steadyrl
from steadyrl.core.episodes import Prompt
from tests.released.record import Counting
from tests.support.engines import generate, group, local_engine
from tests.support.runs import largest_difference, metrics, read_lines
from tests.support.samples import passes
from tests.support.tiny import DEVICE, SHARED_FAMILIES, Recorder, make_policy, make_recipe, model_folder, train

pytestmark = pytest.mark.slow
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs STEADYRL_TEST_DEVICE=cuda")


@pytest.mark.parametrize("family", [*SHARED_FAMILIES, "qwen3_5_text", "qwen3_5_moe_text", "nemotron_h", "lfm2"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_verify_passes_with_the_fused_kernels(project, family, dtype):
    if (DEVICE, dtype) == ("cuda", "bfloat16") and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")
    overrides = [f"model.name={model_folder(family)}", f"model.dtype={dtype}"]
    verification = steadyrl.verify(project, overrides, quiet=True)
    assert [check for check in verification.checks if not check.ok] == []
    assert "prompt-computed-once" in [check.name for check in verification.checks], "the shared path was taken"


@needs_cuda
@pytest.mark.parametrize("fault", [None, "waits for the device", "reads the host"])
def test_decoding_is_replayed_as_a_graph_unless_the_trial_fails(fault, monkeypatch):
    replays, replay, calls = [], torch.cuda.CUDAGraph.replay, itertools.count(1)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    policy = make_policy(make_recipe(model={"device": "cuda"}))

    def meddle(_, inputs, output):
        return output * (float(output.sum() * 0 + 1) if fault == "waits for the device" else next(calls))

    if fault:
        policy.network.model.model.norm.register_forward_hook(meddle)
    replays.clear()
    generate(local_engine(policy), group(Prompt("", (5, 6)), 2, max_new_tokens=20))
    assert len(replays) == {None: 20, "waits for the device": 0, "reads the host": 1}[fault]


def test_a_gpu_samples_the_tokens_that_a_cpu_does_and_resumes_its_run():
    for run, device in (("cpu", "cpu"), ("gpu", DEVICE)):
        train(run, model={"device": device}, run={"steps": 1})
    cpu, gpu = (read_lines(f"{run}/episodes/step-000001.jsonl") for run in ("cpu", "gpu"))
    assert [line["completion"] for line in cpu] == [line["completion"] for line in gpu]
    train("cpu", model={"device": DEVICE}, resume=True)
    train("gpu", model={"device": "cpu"}, resume=True)
    assert [line["reward"] for line in metrics("cpu")] == [line["reward"] for line in metrics("gpu")]


@pytest.mark.parametrize("memory", [{}, {"sampling_batch": 3, "kv_cache_tokens": 256}])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_long_transcripts_are_sampled_as_the_learner_scores_them(family, memory):
    """Rows join and leave, pages are added and, with little room, evicted, all between replays of a graph."""
    model = {"name": model_folder(family, max_position_embeddings=2048)}
    train(model=model, env={"name": Counting, "max_turns": 12}, sampling={"max_new_tokens": 60}, memory=memory)
    assert max(line["logprob_gap"] for line in metrics("run")) < 1e-3
    assert any(line["recomputed_tokens"] for line in metrics("run")) == bool(memory)


@needs_cuda
def test_the_samplers_memory_is_given_back_and_offloaded_activations_leave_the_device():
    model = {"name": str(model_folder("qwen3_5_text", hidden_size=256)), "dtype": "float32"}
    requests = group(Prompt("", (5,) * 100), 64, max_new_tokens=100)

    def kept_bytes(**memory):
        policy = make_policy(make_recipe(model=model, memory=memory))
        generate(local_engine(policy), requests[:1])  # cuBLAS takes its workspace for good
        before = torch.cuda.memory_allocated()
        turns = generate(local_engine(policy), requests)
        assert torch.cuda.memory_allocated() <= before + 2**16
        (forward,) = passes(policy, turns, len(turns))
        return torch.cuda.memory_allocated() - before, forward.hidden.nbytes

    (checkpointed, layer_input), (offloaded, _) = (
        kept_bytes(gradient_checkpointing=True),
        kept_bytes(offload_activations=True),
    )
    assert checkpointed - offloaded > 1.5 * layer_input


@needs_cuda
def test_really_running_out_of_memory_gives_the_same_update():
    sections = {
        "model": {"name": model_folder(intermediate_size=16384), "device": "cuda", "dtype": "float64"},
        "batch": {"prompts_per_step": 4, "group_size": 32},
        "sampling": {"max_new_tokens": 32},
        "memory": {"update_micro_batch": 128},
        "run": {"steps": 1},
    }
    train("roomy", **sections)
    gc.collect()
    torch.cuda.empty_cache()
    recorder = Recorder()
    torch.cuda.set_per_process_memory_fraction(1e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        train("tight", callbacks=[recorder], **sections)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert recorder.messages("out-of-memory")
    assert metrics("tight")[0]["grad_norm"] == pytest.approx(metrics("roomy")[0]["grad_norm"], rel=1e-6)
    assert largest_difference("tight/final", "roomy/final") < 1e-4
