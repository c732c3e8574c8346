import shutil

import peft
import pytest
import torch

import steadyrl
from steadyrl.model.scoring import score_tokens
from tests.support import reference
from tests.support.runs import metrics, weights
from tests.support.samples import passes
from tests.support.tiny import Recorder, make_policy, make_recipe, model_folder, random_groups, stock_model, train

TURN = random_groups(0)[0][1]
LORA = {"lora": {"rank": 4}}


def with_adapter(folder, **options):
    return peft.PeftModel.from_pretrained(stock_model(model_folder()), folder, **options).double().eval()


@pytest.fixture
def trained_adapter():
    """Far from its base, and with dropout."""
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "v_proj", "lm_head"], lora_dropout=0.5, init_lora_weights=False
    )
    peft.get_peft_model(stock_model(model_folder(), torch.float32), config).save_pretrained(
        "adapter", save_embedding_layers=False
    )
    return "adapter"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_merged_export_equals_the_adapter_export(dtype):
    merged = train("merged", model=LORA | {"dtype": dtype}).final
    shutil.copytree("merged", "adapter")
    adapter = train("adapter", model=LORA | {"dtype": dtype, "export": "adapter"}, resume=True).final
    assert all("lora_" in name and tensor.dtype == torch.float32 for name, tensor in weights(adapter).items())

    base = stock_model(model_folder(), getattr(torch, dtype)).double()
    before = reference.logprobs(base, TURN)
    expected = reference.logprobs(peft.PeftModel.from_pretrained(base, adapter).double(), TURN)
    assert (expected - before).abs().max() > 1e-2
    assert (reference.logprobs(stock_model(merged), TURN) - expected).abs().max() < 1e-4


def test_an_existing_adapter_is_the_start_and_the_kl_reference(trained_adapter):
    recorder = Recorder()
    train(model={"adapter": trained_adapter}, algorithm={"kl_coef": 0.1}, callbacks=[recorder])
    turn = recorder.groups[0][0].episodes[0].turns[0]
    assert reference.logprobs(with_adapter(trained_adapter), turn).tolist() == pytest.approx(turn.logprobs, abs=1e-4)
    assert reference.logprobs(stock_model(model_folder()), turn).tolist() != pytest.approx(turn.logprobs, abs=1e-2)
    first, _, last = metrics("run")
    assert abs(first["kl"]) < 1e-9 and last["kl"] > 1e-6 and first["logprob_gap"] < 1e-4


@pytest.mark.parametrize("checkpointing", [False, True])
def test_an_adapters_gradient_equals_pefts(trained_adapter, checkpointing):
    policy = make_policy(
        make_recipe(model={"adapter": trained_adapter}, memory={"gradient_checkpointing": checkpointing})
    )
    turns, stock = random_groups(0)[0], with_adapter(trained_adapter, is_trainable=True)
    for one in passes(policy, turns, 1):
        score_tokens(policy.network, one.hidden, [turns[one.indices[0]]], 1.0).logprobs.sum().backward()
    sum(reference.logprobs(stock, turn).sum() for turn in turns).backward()
    assert reference.distance(reference.gradient(policy.network.model), reference.gradient(stock)) < 1e-5


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"lora": {"targets": ["no_such_proj"]}}, "model.lora.targets"),
        ({"adapter": "./absent"}, "no adapter_config.json"),
        ({"name": "adapter"}, "Give it as model.adapter"),
        (LORA | {"adapter": "adapter"}, "Set one of them to null"),
    ],
)
def test_adapter_mistakes(trained_adapter, model, message):
    with pytest.raises(steadyrl.InputError, match=message):
        train(model=model)
