"""What every engine must do, against stock transformers."""

import math
import random
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from steadyrl.core.recipe import Data
from steadyrl.inference.vllm.engine import VllmEngine
from steadyrl.inference.vllm.needs import ServerNeeds
from steadyrl.model.chat import Chat
from steadyrl.model.info import read_model_info
from steadyrl.model.scoring import score_tokens
from steadyrl.tasks.images import to_image_ref
from tests.support import vision
from tests.support.engines import generate, group, local_engine
from tests.support.samples import passes
from tests.support.tiny import EOS, SECOND_EOS, make_policy, make_recipe, model_folder, random_prompt, stock_model

PROMPTS = [random_prompt(random.Random(seed), 3 + seed) for seed in range(3)]


@pytest.fixture(params=["local", "vllm"])
def make(request, serve):
    def made(folder=None, **model):
        folder = folder or model_folder()
        urls = {"servers": [serve(folder).url for _ in range(2)]} if request.param == "vllm" else None
        recipe = make_recipe(model={"name": str(folder), "dtype": "float32", **model}, vllm=urls)
        info, policy = read_model_info(recipe.model), make_policy(recipe)
        engine, publish = local_engine(policy, info.stop_ids), lambda: None
        if urls:
            engine = opened.enter_context(
                closing(
                    VllmEngine(
                        ServerNeeds(recipe, info, "float32", lambda tokens: None),
                        torch.device("cpu"),
                        Chat(info, recipe.data),
                        print,
                    )
                )
            )
            publish = partial(engine.publish, policy)
        publish()
        return SimpleNamespace(engine=engine, publish=publish, policy=policy, chat=Chat(info, Data(train="-")))

    with ExitStack() as opened:
        yield made


@torch.no_grad()
def stock_logprobs(model, turn, temperature=1.0):
    logits = model(input_ids=torch.tensor([turn.prompt.ids + turn.sampled_ids], device=model.device)).logits[0]
    logprobs = (logits[len(turn.prompt.ids) - 1 : -1] / temperature).log_softmax(-1)
    return [float(row[token]) for row, token in zip(logprobs, turn.sampled_ids, strict=True)]


def test_each_seed_gets_a_turn_with_its_true_logprobs_and_stop_reason(make):
    sizes = zip(PROMPTS, (6, 1, 4), strict=True)
    groups = [group(prompt, size, size, max_new_tokens=20, temperature=1.3) for prompt, size in sizes]
    turns, stock = generate(make().engine, *groups), stock_model(model_folder())
    assert [turn.prompt for turn in turns] == [request.prompt for requests in groups for request in requests]
    for turn in turns:
        assert turn.logprobs == pytest.approx(stock_logprobs(stock, turn, 1.3), abs=1e-4)
        assert not {EOS, SECOND_EOS} & set(turn.spoken_ids)
        assert turn.sampled_ids[-1] in (EOS, SECOND_EOS) if turn.stop_reason == "stop" else len(turn.sampled_ids) == 20
    assert {turn.stop_reason for turn in turns} == {"stop", "length"}


def test_a_request_repeats_itself_whatever_is_beside_it_and_no_two_rows_share_a_stream(make):
    engine = make().engine
    groups = [group(PROMPTS[0], 4, name, max_new_tokens=12, temperature=2) for name in range(2)]
    both = [turn.sampled_ids for turn in generate(engine, *groups)]
    assert [turn.sampled_ids for turn in generate(engine, groups[1])] == both[4:]
    assert [turn.sampled_ids for turn in generate(engine, groups[0][:0:-1])] == both[3:0:-1]
    assert len(set(both)) == 8


def test_tokens_are_drawn_as_often_as_their_logprobs_say(make):
    turns = generate(make().engine, group(PROMPTS[0], 400, max_new_tokens=1, top_k=3))
    counts = Counter((turn.sampled_ids, round(turn.logprobs[0], 3)) for turn in turns)
    assert len(counts) == 3
    assert all(abs(count / 400 - math.exp(logprob)) < 0.08 for (_, logprob), count in counts.items())


def test_the_learner_can_rebuild_what_the_filters_kept(make):
    made = make()
    turns = generate(
        made.engine, group(PROMPTS[1], 4, max_new_tokens=8, temperature=0.8, top_k=10, top_p=0.7, min_p=0.05)
    )
    assert len({count for turn in turns for count in turn.choices}) > 1
    with torch.no_grad():
        (one,) = passes(made.policy, turns, 4)
        scored = score_tokens(made.policy.network, one.hidden, turns, 0.8).logprobs
    assert scored.tolist() == pytest.approx([value for turn in turns for value in turn.logprobs], abs=1e-4)


def test_greedy_answers_are_the_models_own(make):
    turns = generate(make().engine, group(PROMPTS[2], 2, max_new_tokens=1, temperature=0))
    best = int(stock_model(model_folder())(torch.tensor([PROMPTS[2].ids])).logits[0, -1].argmax())
    assert [turn.sampled_ids for turn in turns] == [(best,)] * 2


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_after_publishing_the_new_weights_answer_a_prompt_that_was_seen_before(make, lora):
    made, requests = make(lora=lora), [group(PROMPTS[0], 2, name, max_new_tokens=3) for name in range(4)]
    for _ in range(3):
        for turn in generate(made.engine, *requests):
            with made.policy.as_stock() as model:
                assert turn.logprobs == pytest.approx(stock_logprobs(model, turn), abs=1e-4)
        with torch.no_grad():
            for weight in made.policy.trainable().values():
                weight.add_(torch.randn_like(weight) * 0.03)
        made.publish()


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_images_are_seen_and_no_placeholder_is_sampled(make, family):
    made, stock = make(vision.vision_folder(family)), vision.Stock(vision.vision_folder(family))
    pictures = (to_image_ref(vision.picture(0)), to_image_ref(vision.picture(1, width=16)))
    content = [{"type": "image"}, {"type": "text", "text": "and"}, {"type": "image"}]
    prompt = made.chat.render_messages([{"role": "user", "content": content}], pictures, "")
    for turn in generate(made.engine, group(prompt, 2, max_new_tokens=4)):
        assert turn.logprobs == pytest.approx(stock.logprobs(turn).tolist(), abs=1e-4)
