"""What is done about a GPU's faults, as far as a CPU can show it."""

import pytest
import torch

import steadyrl
from steadyrl.model import packed_attention
from steadyrl.model.precision import prepare_device
from tests.support.tiny import Recorder, make_policy, make_recipe, train


def test_a_gpu_whose_driver_is_too_old_is_not_picked(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    recorder = Recorder()
    train(overrides=["model.device=auto", "run.steps=1", "memory.shard=true"], callbacks=[recorder])
    assert recorder.model_plan.device == "cpu" and "driver" in recorder.messages("gpu-unusable")[0]
    assert recorder.messages("nothing-to-shard")
    with pytest.raises(steadyrl.InputError, match="Update the driver"):
        train("other", ["model.device=cuda"])


def test_cudnns_attention_is_switched_off_for_a_gpu():
    try:
        prepare_device(torch.device("cuda"))
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def test_the_probe_meets_a_kernel_that_fails_only_in_the_runs_type(monkeypatch):
    attend = packed_attention.scaled_dot_product_attention

    def without_bfloat16(query, *others, **options):
        if query.dtype == torch.bfloat16:
            raise RuntimeError("no kernel for this type")
        return attend(query, *others, **options)

    monkeypatch.setattr(packed_attention, "scaled_dot_product_attention", without_bfloat16)
    findings = []
    assert not make_policy(make_recipe(model={"dtype": "bfloat16"}), findings.append).shares_prefix
    assert "no kernel for this type" in findings[0].message
