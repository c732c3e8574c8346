"""final/ is the model that was trained, for whoever loads it."""

import peft
import pytest
import torch
from safetensors.torch import load_file

import steadyrl
from steadyrl.model import adapters
from tests.support.talkers import as_a_stranger, byte_tokenizer, gap, one_step, saved, talker, text_model
from tests.support.tiny import varied


@pytest.mark.parametrize(
    ("lora", "stays_tied"),
    [
        ({"targets": ["v_proj"]}, True),
        ({"targets": ["lm_head"]}, False),
        ({"targets": ["embed_tokens"]}, False),
        ({"targets": ["embed_tokens", "lm_head"]}, False),
        ({"options": {"modules_to_save": ["lm_head"]}}, False),
        ({"options": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}}, True),
        ({"options": {"use_dora": True, "use_rslora": True}}, True),
    ],
    ids=str,
)
def test_merging_into_a_tied_layer_leaves_its_twin_alone(lora, stays_tied):
    base = saved(text_model(byte_tokenizer(), tie_word_embeddings=True), byte_tokenizer())
    result = one_step({"name": base, "lora": lora}, ["optimizer.lr=1e-2"]).result
    trained = peft.PeftModel.from_pretrained(as_a_stranger(base), result.folder / "checkpoints/step-000001")
    final = as_a_stranger(result.final)
    assert gap(final, trained) < 1e-4 and gap(final, as_a_stranger(base)) > 1e-2
    assert final.config.tie_word_embeddings == stays_tied


def test_an_export_that_differs_fails_the_run_and_verify(monkeypatch):
    base = saved(text_model(byte_tokenizer(), tie_word_embeddings=True), byte_tokenizer())
    model = {"name": base, "lora": {"targets": ["lm_head"]}}
    monkeypatch.setattr(adapters, "merge", lambda model, adapter, dtype: adapter.merge_and_unload())
    with pytest.raises(steadyrl.RunError, match=r"does not load as the model that was trained: its logits differ"):
        one_step(model, ["optimizer.lr=1e-2"])
    verification = steadyrl.verify(model=model, data=[{"prompt": "?"}], rewards=[varied])
    assert [check.name for check in verification.checks if not check.ok] == ["final-logits"]


@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.parametrize("stop_tokens", [[], ["k"]])
def test_generate_stops_where_training_did(stop_tokens, lora):
    tokenizer = byte_tokenizer()
    base = saved(talker(tokenizer, "ok<|im_end|>xyz", eos_token_id=257), tokenizer)
    seen = one_step({"name": base, "lora": lora}, sampling={"stop_tokens": stop_tokens})
    turn = seen.episodes[0].turns[0]
    ids = as_a_stranger(seen.result.final).generate(torch.tensor([turn.prompt.ids]), max_new_tokens=12)
    assert tuple(ids[0].tolist()) == turn.prompt.ids + turn.sampled_ids
    assert len(turn.sampled_ids) == 3 - len(stop_tokens)


@pytest.mark.parametrize("model", [{}, {"lora": {}}, {"lora": {}, "export": "adapter"}], ids=str)
@pytest.mark.parametrize(
    ("setting", "dtype"), [(None, torch.float32), ("source", torch.bfloat16), ("fp16", torch.float16)]
)
def test_the_export_has_the_type_that_is_asked_for(setting, dtype, model):
    base = saved(text_model(byte_tokenizer()).to(torch.bfloat16), byte_tokenizer())
    result = one_step({"name": base, "export_dtype": setting, **model}, ["optimizer.lr=1e-2"]).result
    (file,) = result.final.glob("*.safetensors")
    assert {tensor.dtype for tensor in load_file(file).values()} == {dtype}
    (exact,) = result.folder.glob("checkpoints/*/*.safetensors")
    if exact.name == file.name:
        assert all(torch.equal(load_file(file)[name], tensor.to(dtype)) for name, tensor in load_file(exact).items())
    else:
        trained = peft.PeftModel.from_pretrained(as_a_stranger(base).float(), exact.parent).merge_and_unload()
        for name, tensor in trained.state_dict().items():
            torch.testing.assert_close(load_file(file)[name], tensor.to(dtype))
