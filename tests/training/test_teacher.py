"""On-policy distillation, against the formula on plain transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import steadyrl
from steadyrl.core.errors import InputError
from tests.inference.test_vllm import on_call
from tests.support import reference, vision
from tests.support.envs import Slides
from tests.support.ranks import on_ranks
from tests.support.runs import largest_difference, metrics, read_lines
from tests.support.talkers import byte_tokenizer, saved, text_model
from tests.support.tiny import (
    DEVICE,
    ROWS,
    VOCABULARY,
    Recorder,
    make_tokenizer,
    model_folder,
    stock_model,
    train,
    varied,
)

EXACT = {"dtype": "float64"}
STEADY = {"lr": 1e-3, "eps": 1e-4}


def teacher_folder():
    return str(model_folder("qwen3"))


def alike(completions):
    return [1.0] * len(completions)


@pytest.mark.parametrize(
    ("rewards", "sections"),
    [
        ([], {"batch": {"group_size": 1}}),
        ([varied], {"memory": {"update_micro_batch": 1, "experience_micro_batch": 3}}),
        ([varied], {"sampling": {"temperature": 0.7}, "memory": {"share_prefix": False}}),
        ([alike], {"algorithm": {"dynamic_sampling": True}}),
        ([lambda completions: [None] * len(completions)], {}),
    ],
)
def test_the_gradient_and_teacher_kl_follow_the_formula(rewards, sections):
    seen, temperature = Recorder(), sections.get("sampling", {}).get("temperature", 1.0)
    teacher = {"name": teacher_folder(), "coef": 0.5}
    train(overrides=["run.steps=1"], model=EXACT, rewards=rewards, teacher=teacher, callbacks=[seen], **sections)
    student, teacher = stock_model(model_folder()), stock_model(teacher_folder())
    losses, gaps = [], []
    for group in seen.groups[0]:
        scores = torch.tensor([episode.reward or 0.0 for episode in group.episodes], dtype=torch.float64)
        advantages = ((scores - scores.mean()) / (scores.std() + 1e-4)).nan_to_num() if len(scores) > 1 else scores
        for episode, advantage in zip(group.episodes, advantages, strict=True):
            own = reference.logprobs(student, episode.turns[0], temperature)
            gaps.append((own - reference.logprobs(teacher, episode.turns[0], temperature)).detach())
            losses.append(-((advantage - 0.5 * gaps[-1]) * own).mean())
    torch.stack(losses).mean().backward()
    (line,) = metrics("run")
    assert line["teacher_kl"] == pytest.approx(float(torch.cat(gaps).mean()), rel=1e-5)
    assert line["grad_norm"] == pytest.approx(float(reference.gradient(student).norm()), rel=1e-5)
    logged = read_lines("run/episodes/step-000001.jsonl")[0]["turns"][0]["teacher_advantages"]
    assert logged == pytest.approx((-0.5 * gaps[0]).tolist(), abs=1e-5)
    assert {finding.rule for finding in seen.findings} <= {"teacher-keeps-groups"}


@pytest.mark.slow
def test_a_student_moves_towards_its_teacher_and_diagnose_finds_no_fault():
    train(overrides=["run.steps=30", "optimizer.lr=5e-3", "batch.group_size=16"], rewards=[], teacher=teacher_folder())
    kl = [line["teacher_kl"] for line in metrics("run")]
    assert sum(kl[-5:]) < sum(kl[:5]) / 2
    assert steadyrl.diagnose("run")[0].verdict == "healthy"


@pytest.mark.parametrize("sampling", [{"top_p": 0.01}, {"constraint": {"regex": "[a-e]{2,5}"}}])
def test_a_policy_agrees_with_itself_under_any_filter_and_not_with_another(sampling):
    pytest.importorskip("llguidance")
    tokenizer = byte_tokenizer()
    own, other = saved(text_model(tokenizer), tokenizer), saved(text_model(tokenizer, vocab_size=300), tokenizer, "b")
    for name, teacher in {"same": own, "other": other}.items():
        train(name, ["run.steps=1"], model={"name": own}, rewards=[], teacher=teacher, sampling=sampling)
    assert abs(metrics("same")[0]["teacher_kl"]) < 1e-5 and abs(metrics("other")[0]["teacher_kl"]) > 1e-2


def test_rewards_may_only_measure():
    train("measured", teacher={"name": teacher_folder(), "use_rewards": False}, data={"train": ROWS, "eval": ROWS})
    train("without", teacher=teacher_folder(), rewards=[])
    assert steadyrl.evaluate("measured", ["batch.group_size=1"], data={"eval": ROWS}, rewards=[varied]).tasks == 5
    assert largest_difference("measured/final", "without/final") == 0
    assert metrics("measured")[0]["reward"] > 0 and metrics("without")[0]["reward"] is None


def test_the_teacher_reads_each_prompt_once(monkeypatch):
    counts, seen = [], Recorder()
    forward = torch.nn.Embedding.forward

    def counting(self, ids):
        counts.extend([ids.numel()] * (not self.weight.requires_grad))
        return forward(self, ids)

    seen.on_start = lambda *_: monkeypatch.setattr(torch.nn.Embedding, "forward", counting)
    seen.on_step = lambda *_: monkeypatch.undo()
    train(overrides=["run.steps=1"], teacher=str(model_folder("qwen3_5_text")), callbacks=[seen])
    groups = [[episode.turns[0] for episode in group.episodes] for group in seen.groups[0]]
    assert (
        0
        < sum(counts)
        <= sum(len(turns[0].prompt.ids) + sum(len(one.sampled_ids) for one in turns) for turns in groups)
    )


def test_an_adapter_resumes_bit_for_bit_and_not_with_another_teacher():
    sections = {"model": {"lora": {"rank": 2}}, "teacher": teacher_folder()}
    train("unbroken", **sections)
    train("run", ["run.steps=1"], **sections)
    with pytest.raises(InputError, match=r"teacher\.name: .*a folder with content"):
        train("run", [f"teacher.name={model_folder('gemma')}"], resume=True, **sections)
    train("run", resume=True, **sections)
    assert largest_difference("run/final", "unbroken/final") == 0 and metrics("run") == metrics("unbroken")


def test_a_run_folder_or_an_adapter_is_a_teacher():
    train("first", ["optimizer.lr=0.03", "model.export=adapter"], model={"lora": {"rank": 2}})
    train("a", ["run.steps=1"], teacher="first")
    train("b", ["run.steps=1"], teacher={"name": str(model_folder()), "adapter": "first/checkpoints/step-000003"})
    assert metrics("a")[0]["teacher_kl"] == pytest.approx(metrics("b")[0]["teacher_kl"], abs=1e-5) != pytest.approx(0)


def test_a_teacher_that_cannot_score_the_policys_ids_is_refused_before_a_run_starts(serve):
    tokenizer = byte_tokenizer()
    other = saved(text_model(tokenizer), tokenizer)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    wider = saved(stock_model(model_folder(vocab_size=VOCABULARY + 1)), tokenizer, "wider")
    pictured = {
        "model": {"name": vision.vision_folder("qwen3_vl")},
        "data": [{"prompt": "a", "image": vision.picture(0)}],
    }
    processor = Path(shutil.copytree(vision.vision_folder("qwen3_vl"), "coarse"), "preprocessor_config.json")
    processor.write_text(
        json.dumps(json.loads(processor.read_text()) | {"size": {"shortest_edge": 64, "longest_edge": 256}})
    )
    refusals = {
        "another vocabulary: id 0 is '<s>' to the policy, and '!' to it": {"teacher": other},
        "another vocabulary: id .* is '<tool>'": {"teacher": teacher_folder(), "model": {"name": wider}},
        "another vocabulary: it spells": {"teacher": {"server": serve(other).url}},
        "over the teacher's context of 12": {"teacher": str(model_folder(max_position_embeddings=12))},
        "does not serve big": {"teacher": {"server": serve().url, "name": "big"}},
        r"teacher\.name is .*holds no config\.json": {"teacher": str(Path.cwd())},
        r"cannot score at sampling\.temperature": {
            "teacher": {"server": "127.0.0.1:1"},
            "sampling": {"temperature": 2},
        },
        "only steadyrl's own trainer": {"teacher": teacher_folder(), "run": {"trainer": "trl"}},
        "nothing would be learned": {"teacher": {"name": teacher_folder(), "coef": 0}, "rewards": []},
        "does not turn an image into the same tokens": {"teacher": "./coarse", **pictured},
    }
    for message, sections in refusals.items():
        with pytest.raises(InputError, match=message):
            train(**sections)
    assert not Path("run").exists()
    train(overrides=["run.steps=1"], teacher=wider)


@pytest.mark.parametrize("version", ["0.32.0", "0.35.0"])
def test_a_teacher_on_a_server_teaches_what_a_local_one_does(serve, version):
    server = serve(teacher_folder(), dev_mode=False, version=version)
    server.meddle = on_call("/inference/v1/generate", (5,), lambda: (503, {}))
    train("served", teacher={"server": server.url}, optimizer=STEADY)
    train("local", teacher=teacher_folder(), optimizer=STEADY)
    assert largest_difference("served/final", "local/final") < 1e-5
    assert {"skip_reading_prefix_cache" in body["sampling_params"] for body in server.bodies()} == {version == "0.35.0"}
    server.meddle = lambda route, body: (404, {}) if "generate" in route else None
    with pytest.raises(InputError, match="--enable-scale-out"):
        train("old", teacher={"server": server.url})


def test_episodes_with_images_are_scored_turn_by_turn_here_and_on_a_server(serve):
    folder = vision.vision_folder("idefics3", padding=0)
    sections = {"model": {"name": folder}, "env": {"name": Slides, "max_turns": 3}, "sampling": {"max_new_tokens": 3}}
    for name, teacher in {"local": str(folder), "served": {"server": serve(folder).url}}.items():
        train(name, ["run.steps=1"], teacher=teacher, rewards=[], **sections)
    assert metrics("local")[0]["turns"] > 1 and abs(metrics("local")[0]["teacher_kl"]) < 1e-5
    assert 0 < metrics("served")[0]["teacher_kl"] < 0.2  # the server does not ban the image's placeholders


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_ranks_learn_what_one_process_does_from_every_source_at_once(shard):
    demonstrations = [{"prompt": row["prompt"], "completion": row["answer"]} for row in ROWS]
    sections = {
        "model": {"dtype": "float64", "device": "cpu"},
        "teacher": teacher_folder(),
        "warm_start": {"data": demonstrations, "steps": 3, "lr": 1e-3, "demonstrations_per_step": 3},
        "algorithm": {"kl_coef": 0.1, "kl_in_reward": True},
        "optimizer": STEADY,
    }
    train("alone", **sections)
    on_ranks(2, lambda: train("ranks", ["run.steps=1"], memory={"shard": shard}, **sections))
    on_ranks(2, lambda: train("ranks", resume=True, memory={"shard": shard}, **sections))
    assert largest_difference("alone/final", "ranks/final") < 1e-7

    def verify():
        given = sections | {"model": {"name": model_folder(), "device": "cpu"}, "memory": {"shard": shard}}
        found = steadyrl.verify(data=ROWS, sampling={"max_new_tokens": 8}, rewards=[varied], quiet=True, **given)
        assert found.ok and "devices-teacher-logprobs" in {check.name for check in found.checks}

    on_ranks(2, verify)


def test_verify_covers_a_teacher_a_warm_start_and_a_kl_in_the_reward(monkeypatch):
    def failed():
        checks = steadyrl.verify(
            model={"name": model_folder(), "device": DEVICE, "dtype": "float32"},
            data=ROWS[:2],
            sampling={"max_new_tokens": 8},
            teacher=teacher_folder(),
            warm_start=[{"prompt": "say a", "completion": "a"}],
            algorithm={"kl_coef": 0.1, "kl_in_reward": True},
            quiet=True,
        ).checks
        return {check.name for check in checks if not check.ok}

    assert failed() == set()
    from steadyrl.learning import micro_batches, updater

    score = micro_batches.score_tokens
    monkeypatch.setattr(updater.LocalUpdater, "reference_logprobs", updater.LocalUpdater.logprobs)
    monkeypatch.setattr(
        micro_batches, "score_tokens", lambda network, hidden, *rest: score(network, 0.9 * hidden, *rest)
    )
    assert failed() >= {"teacher-logprobs", "warm-start-loss", "warm-start-gradient", "reward-kl"}
