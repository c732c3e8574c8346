"""Vision models against stock transformers in float64, on prompts with 0, 1 and 3 images."""

import random
from dataclasses import replace

import pytest
import torch

import steadyrl
from steadyrl.core.episodes import Task
from steadyrl.core.errors import InputError
from steadyrl.learning.micro_batches import MicroBatchRunner
from steadyrl.learning.samples import make_samples, make_update
from steadyrl.model.chat import Chat
from steadyrl.model.info import read_model_info
from steadyrl.model.merged_sequence import merge_turns
from steadyrl.model.parts import tower_weights
from steadyrl.model.tower import Tower
from steadyrl.tasks.agents.prompts import observation_message
from steadyrl.tasks.images import to_image_ref
from tests.support import reference
from tests.support.engines import generate, group, local_engine
from tests.support.runs import largest_difference, metrics, read_lines, weights
from tests.support.samples import passes, rollouts_of
from tests.support.tiny import DEVICE, Recorder, make_policy, train
from tests.support.vision import FAMILIES, Stock, picture, vision_folder, vision_recipe

ROWS = [
    {"prompt": "no picture"},
    {"prompt": "one", "image": picture(1)},
    {"prompt": "<image> or <image>, or <image>?", "images": [picture(2, 40, 16), picture(3, 16, 32), picture(1)]},
]


def load(family, **sections):
    recipe = vision_recipe(family, **sections)
    return recipe, Chat(read_model_info(recipe.model), recipe.data), make_policy(recipe)


def prompt_of(chat, *images):
    message = observation_message("look", len(images))
    return chat.render(Task(0, "row 1", "", (message,), {}, tuple(map(to_image_ref, images))))


def sample(policy, prompts, rows="auto", size=3):
    groups = (group(prompt, size, at, max_new_tokens=6, temperature=0.8) for at, prompt in enumerate(prompts))
    return generate(local_engine(policy, range(60), sampling_batch=rows), *groups)


def three_prompts(chat):
    return [prompt_of(chat, *images) for images in ([], [picture(1)], ROWS[2]["images"])]


def with_transcripts(chat, policy, turns):
    """Each turn but the first is followed by two more, one of which brings a new image."""
    longer = [turns[0]]
    for number, turn in enumerate(turns[1:]):
        longer.append(turn)
        for images in ((), (to_image_ref(picture(number, 16, 24)),))[:: random.Random(number).choice((1, -1))]:
            prompt = chat.extend(longer[-1], [observation_message("next", len(images))], images, "row 1")
            longer += sample(policy, [prompt], size=1)
    return longer


@pytest.mark.parametrize("family", [*FAMILIES, "llava"])
def test_prompt_ids_are_the_processors(family):
    _, chat, _ = load(family)
    stock = Stock(vision_folder(family))
    for prompt in three_prompts(chat):
        assert list(prompt.ids) == stock.encode(prompt.text, [image.open() for image in prompt.images])[0]


@pytest.mark.parametrize("path", ["shared", "plain", "no cache"])
@pytest.mark.parametrize("family", [*FAMILIES, "llava"])
def test_sampled_logprobs_are_the_stock_models_in_any_batch(family, path):
    _, chat, policy = load(family, memory={"share_prefix": path == "shared"})
    assert policy.shares_prefix == (path == "shared")
    if path == "no cache":
        policy = replace(policy, samples_with_cache=False)
    stock, turns = Stock(vision_folder(family)), sample(policy, three_prompts(chat))
    assert len({len(turn.sampled_ids) for turn in turns}) > 2
    for turn in turns:
        assert turn.logprobs == pytest.approx(stock.logprobs(turn, 0.8).tolist(), abs=1e-5)
    assert [t.sampled_ids for t in sample(policy, three_prompts(chat), rows=2)] == [t.sampled_ids for t in turns]


@pytest.mark.slow
@pytest.mark.parametrize(("share_prefix", "trained_tower"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_the_stock_models_at_every_micro_batch_size(family, share_prefix, trained_tower):
    sections = {"model": {"vision": {"train": trained_tower}}, "algorithm": {"averaging": "token"}}
    recipe, chat, policy = load(family, memory={"share_prefix": share_prefix}, **sections)
    turns = with_transcripts(chat, policy, sample(policy, three_prompts(chat)))
    advantages = [(-1) ** at * (1 + at / 7) for at in range(len(turns))]

    stock = Stock(vision_folder(family))
    for name, weight in stock.model.named_parameters():
        weight.requires_grad_(
            trained_tower or any(part in name for part in ("text_model", "language_model", "lm_head"))
        )
    total = sum(-advantage * stock.logprobs(turn).sum() for turn, advantage in zip(turns, advantages, strict=True))
    (total / sum(len(turn.sampled_ids) for turn in turns)).backward()

    by_turn = iter(advantages)  # so the advantages of one sample differ
    rollouts = [
        make_samples(at, one.turns, [value for turn in one.turns for value in [next(by_turn)] * len(turn.sampled_ids)])
        for at, one in enumerate(merge_turns(turns))
    ]
    assert max(len(sample.sequence.turns) for (sample,) in rollouts) == 3
    rows = make_update(rollouts, recipe.algorithm, 6).samples
    for size in (1, 2, 4, 99):
        MicroBatchRunner(policy, recipe.changed(memory={"update_micro_batch": size}), print).backward(rows, None, None)
        assert reference.distance(reference.gradient(policy.network.model), reference.gradient(stock.model)) < 1e-5


def test_a_transcript_is_computed_once_in_learning():
    _, chat, policy = load("qwen2_5_vl")
    turns = with_transcripts(chat, policy, sample(policy, three_prompts(chat)[1:2]))
    counts = []
    policy.network.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: counts.append(ids[0].numel()))
    list(passes(policy, turns, 1))
    shared = len(turns[0].prompt.ids)
    ends = [len(turn.prompt.ids) + len(turn.sampled_ids) - 1 for turn in (turns[0], turns[3], turns[6])]
    assert sum(counts) == shared + sum(end - shared for end in ends)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_placeholder_is_never_sampled_however_likely_and_scoring_agrees(family):
    recipe, chat, policy = load(family, sampling={"temperature": 0.8})
    banned = torch.tensor(Stock(vision_folder(family)).placeholder_ids, device=DEVICE)
    head = policy.network.model.get_output_embeddings()
    head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, banned, 50.0))
    turns = sample(policy, three_prompts(chat))
    assert not {token for turn in turns for token in turn.sampled_ids} & set(banned.tolist())
    rows = make_update(rollouts_of(turns, [1.0] * 9), recipe.algorithm, 6).samples
    scored = MicroBatchRunner(policy, recipe, print).logprobs(rows)
    assert all(scored[row.key].tolist() == pytest.approx(row.sampler_logprobs, abs=1e-5) for row in rows)


def train_vision(family="idefics3", output="run", model=None, **sections):
    return train(output, model={"name": vision_folder(family), **(model or {})}, **{"data": ROWS, **sections})


@pytest.mark.parametrize(("trained_tower", "expected"), [(False, 1), (True, 2)])
def test_an_image_is_encoded_once_for_its_group_and_only_once_if_the_tower_is_frozen(
    monkeypatch, trained_tower, expected
):
    encoded, encode = [], Tower._encode
    monkeypatch.setattr(Tower, "_encode", lambda self, image: encoded.append(image) or encode(self, image))
    sections = {"memory": {"update_micro_batch": 1}, "run": {"steps": 1, "output": "run"}}
    train_vision(model={"vision": {"train": trained_tower}}, data=ROWS[1:2], **sections)
    assert len(encoded) == expected


@pytest.mark.parametrize("model", [{}, {"lora": True}, {"vision": {"train": True}}], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_a_run_trains_the_right_weights_resumes_and_can_be_evaluated(family, model):
    whole = train_vision(family, "whole", model, algorithm={"kl_coef": 0.1})
    assert max(line["logprob_gap"] for line in metrics("whole")) < 1e-4
    before, after = weights(vision_folder(family)), weights(whole.final)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed
    assert any("vis" in name or "connector" in name for name in changed) == ("vision" in model)

    train_vision(family, "parts", model, algorithm={"kl_coef": 0.1}, overrides=["run.steps=1"])
    parts = train_vision(family, "parts", model, algorithm={"kl_coef": 0.1}, resume=True)
    assert largest_difference(whole.final, parts.final) <= (0 if DEVICE == "cpu" else 1e-3)
    options = {"model": "unused", "data": ROWS, "rewards": {"function": "regex", "args": {"pattern": ""}}}
    assert steadyrl.evaluate(options, weights=whole.final, sampling={"max_new_tokens": 2}, quiet=True).reward == 1


def test_lora_leaves_a_frozen_tower_without_adapters():
    _, _, policy = load("qwen3_vl", model={"lora": True})
    model = policy.network.model
    assert not any(weight.requires_grad for weight in tower_weights(model))
    assert not [name for name, _ in model.named_parameters() if "visual" in name and "lora" in name]


@pytest.mark.parametrize(
    ("family", "limits", "tokens"),
    [
        ("qwen2_5_vl", {"max_pixels": 256}, 4),  # 64 pixels a token
        ("qwen3_vl", {"min_pixels": 16384}, 256),
        ("idefics3", {"max_pixels": 100}, 1),  # one tile of 8 x 8
        ("idefics3", {"max_pixels": 1000}, 4),  # one whole tile
        ("idefics3", {"max_pixels": 1024}, 20),  # four tiles and the overview
    ],
)
def test_pixel_limits_set_the_token_count_and_are_saved_with_the_model(family, limits, tokens):
    recorder, rows = Recorder(), [{"prompt": "a", "image": picture(0, 64, 64)}]
    result = train_vision(family, model={"vision": limits}, data=rows, callbacks=[recorder], overrides=["run.steps=1"])
    prompt, saved = recorder.model_plan.first_prompt, Stock(result.final)
    assert prompt.ids.count(saved.model.config.image_token_id) == tokens
    assert list(prompt.ids) == saved.encode(prompt.text, [picture(0, 64, 64)])[0]
    (logged,) = read_lines("run/episodes/step-000001.jsonl")[0]["turns"][0]["images"]
    assert to_image_ref(f"run/episodes/{logged}").open().tobytes() == picture(0, 64, 64).tobytes()


@pytest.mark.parametrize(
    ("rows", "sections", "message"),
    [
        (ROWS, {"data": {"max_prompt_tokens": 40}}, r"row 3: the prompt is too long.*max_pixels"),
        ([{"prompt": "a <|image_pad|>"}], {}, r"row 1: .*holds <\|image_pad\|> 1 times, for 0 images"),
        ([{"prompt": "a <image>", "img": "a.png"}], {}, "row 1: .*has no image. Set data.image_column"),
        ([{"prompt": "a", "image": picture(0, 900, 2)}], {}, "row 1: .*cannot take an image of 900 x 2"),
        (ROWS, {"model": {"vision": {"max_pixels": 32}}}, "It is an area"),
        (ROWS, {"data": {"chat_template": "{{ messages[0].role }}"}}, "row 2: .*does not show images"),
    ],
)
def test_a_row_that_the_model_cannot_take_is_named_before_the_weights_load(rows, sections, message):
    recorder = Recorder()
    with pytest.raises(InputError, match=message):
        train_vision(
            "qwen2_5_vl",
            "run",
            sections.get("model"),
            data={"train": rows, **sections.get("data", {})},
            callbacks=[recorder],
        )
    assert recorder.model_plan is None


def test_images_under_another_name_are_pointed_out():
    train_vision(
        data=[{"prompt": "a", "shot": picture(0)}], callbacks=[recorder := Recorder()], overrides=["run.steps=1"]
    )
    assert [one.fix for one in recorder.findings if one.rule == "no-images"] == ["Set data.image_column to shot."]


def test_a_text_model_refuses_images():
    with pytest.raises(InputError, match=r"row 2: the prompt has images.*vision model"):
        train(data=ROWS)
