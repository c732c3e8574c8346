"""Reward models, against plain transformers on one conversation at a time, and against TRL."""

import datasets
import pytest
import torch
import transformers
import trl

import steadyrl
from steadyrl.core.errors import InputError, RunError
from steadyrl.model.reward_model import RewardModel
from tests.support.talkers import byte_tokenizer, one_step, saved, text_model
from tests.support.tiny import ROWS, Recorder, make_tokenizer, model_folder, stock_model, train
from tests.tasks.test_rewards import score

OWN_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"


def classifier(pad="<pad>", **changes):
    tokenizer = byte_tokenizer(OWN_TEMPLATE, ["<pad>"], pad_token=pad)
    config = text_model(tokenizer, **{"num_labels": 1, "pad_token_id": tokenizer.pad_token_id} | changes).config
    return transformers.AutoModelForSequenceClassification.from_config(config).eval(), tokenizer


@torch.no_grad()
def expected(model, tokenizer, group, label=0):
    asked = {"role": "user", "content": group.task.prompt}
    chats = ([asked, {"role": "assistant", "content": episode.text}] for episode in group.episodes)
    return [float(model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits[0, label]) for chat in chats]


def scored(reward, output="run", **sections):
    seen = Recorder()
    train(output, ["run.steps=1"], rewards=[reward], callbacks=[seen], **sections)
    return seen.groups[0]


@pytest.mark.parametrize("size", ["auto", 1, 3])
def test_a_named_model_reads_its_own_template_in_batches_of_any_size(size, monkeypatch):
    model, tokenizer = classifier()
    saved(model, tokenizer, "grader-0.6B")
    sizes, forward = [], type(model).forward
    monkeypatch.setattr(type(model), "forward", lambda *a, **k: sizes.append(len(k["input_ids"])) or forward(*a, **k))
    groups = scored("grader-0.6B", memory={"experience_micro_batch": size})
    assert sizes == {"auto": [8], 1: [1] * 8, 3: [3, 3, 2]}[size]
    for group in groups:
        found = [episode.rewards["grader-0.6B"] for episode in group.episodes]
        assert found == pytest.approx(expected(model, tokenizer, group), abs=1e-5) and len(set(found)) > 1


def test_a_loaded_model_is_run_without_dropout_and_left_as_it_was():
    model, tokenizer = classifier(num_labels=2, attention_dropout=0.5)
    groups = scored({"function": model.train(), "tokenizer": tokenizer, "args": {"label": "LABEL_1"}})
    assert model.training
    found = [episode.reward for episode in groups[0].episodes]
    assert found == pytest.approx(expected(model.eval(), tokenizer, groups[0], label=1), abs=1e-5)


@pytest.mark.parametrize("pad", ["<pad>", None])
def test_scores_equal_trls(pad):
    folder = saved(*classifier(pad), "grader")
    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]
    group = scored(folder, data=rows)[0]
    config = trl.GRPOConfig("trl", use_cpu=True, bf16=False, report_to="none")
    trainer = trl.GRPOTrainer(
        stock_model(model_folder()), folder, config, datasets.Dataset.from_list(rows), processing_class=make_tokenizer()
    )
    completions = [[{"role": "assistant", "content": episode.text}] for episode in group.episodes]
    theirs = trainer._calculate_rewards([{"prompt": ""}] * 4, [group.task.prompt] * 4, completions, [[0]] * 4)
    assert [episode.reward for episode in group.episodes] == pytest.approx(theirs[:, 0].tolist(), abs=1e-5)


def test_the_drop_in_trainer_takes_reward_processing_classes():
    model, tokenizer = classifier()
    config = trl.GRPOConfig("run", use_cpu=True, bf16=False, max_steps=1, max_completion_length=4, report_to="none")
    trainer = steadyrl.GRPOTrainer(str(model_folder()), [model], config, ROWS, None, None, [tokenizer], quiet=True)
    assert trainer.train().metrics["rewards/reward_model"] != 0


def test_what_would_give_meaningless_scores_is_refused():
    with pytest.raises(InputError, match=r"lacks score\.weight, so it is no trained reward model"):
        scored(str(model_folder()))
    with pytest.raises(InputError, match="Load it with AutoModelForSequenceClassification"):
        scored(stock_model(model_folder()))
    with pytest.raises(InputError, match=r"3 labels.*args\.label"):
        scored(saved(*classifier(num_labels=3), "three"))
    with pytest.raises(InputError, match="tokenizer is unknown"):
        scored(classifier()[0])
    with pytest.raises(RunError, match="reads 1 to 10 tokens, and the conversation has"):
        one_step(str(model_folder()), rewards=[saved(*classifier(max_position_embeddings=10), "short")])


def test_an_encoder_takes_a_pair_and_only_what_its_positions_hold():
    tokenizer = byte_tokenizer(None, ["<pad>"], pad_token="<pad>", sep_token="<|im_end|>")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.RobertaConfig(**sizes, vocab_size=300, num_labels=1, max_position_embeddings=12)
    reward = {
        "function": transformers.RobertaForSequenceClassification(config),
        "tokenizer": tokenizer,
        "on_error": "skip",
    }
    episodes = score([reward], rows=[{"prompt": "12345678"}] * 2, load_model=RewardModel)
    assert [episode.reward is None for episode in episodes] == [False, False, True, True]


def test_verify_finds_a_model_whose_scores_depend_on_the_batch():
    model, tokenizer = classifier()
    rewards = [{"function": model, "tokenizer": tokenizer, "name": "m"}]
    for is_ok in (True, False):
        checks = steadyrl.verify(
            sampling={"max_new_tokens": 8}, model=str(model_folder()), data=ROWS[:1], rewards=rewards, quiet=True
        ).checks
        assert {check.name: check.ok for check in checks}["reward-model-batch/m"] == is_ok
        model.score.register_forward_hook(lambda _, __, logits: logits + len(logits))
