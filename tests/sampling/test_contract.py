"""What every sampler must do, against stock transformers."""

import math
import random
from collections import Counter
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import torch

from steadyrl.core.recipe import Data, Sampling
from steadyrl.core.seeds import derive_seed
from steadyrl.model.card import read_card
from steadyrl.model.chat import Chat
from steadyrl.model.scoring import score_tokens
from steadyrl.sampling.local import LocalSampler
from steadyrl.sampling.sampler import Request
from steadyrl.sampling.vllm.sampler import VllmSampler
from steadyrl.tasks.images import to_picture
from tests.support import vision
from tests.support.tiny import EOS, SECOND_EOS, make_policy, make_recipe, model_folder, random_prompt, stock_model

PROMPTS = [random_prompt(random.Random(seed), 3 + seed) for seed in range(3)]


def request(prompt, size, name=0):
    return Request(prompt, tuple(derive_seed(name, at) for at in range(size)))


@pytest.fixture(params=["local", "vllm"])
def make(request, serve):
    def made(folder=None, **model):
        folder = folder or model_folder()
        urls = {"servers": [serve(folder).url for _ in range(2)]} if request.param == "vllm" else None
        recipe = make_recipe(model={"name": str(folder), "dtype": "float32", **model}, vllm=urls)
        card, policy = read_card(recipe.model), make_policy(recipe)
        sampler = LocalSampler(policy, card.stop_ids, "auto", print)
        if urls:
            sampler = opened.enter_context(closing(VllmSampler(recipe, card, card.stop_ids, print)))
        sampler.sync(policy)
        return SimpleNamespace(sampler=sampler, policy=policy, chat=Chat(card, Data(train="-")))

    with ExitStack() as opened:
        yield made


@torch.no_grad()
def stock_logprobs(model, turn, temperature=1.0):
    logits = model(input_ids=torch.tensor([turn.prompt.ids + turn.sampled_ids], device=model.device)).logits[0]
    logprobs = (logits[len(turn.prompt.ids) - 1 : -1] / temperature).log_softmax(-1)
    return [float(row[token]) for row, token in zip(logprobs, turn.sampled_ids, strict=True)]


def test_each_seed_gets_a_turn_with_its_true_logprobs_and_stop_reason(make):
    requests = [request(prompt, size, size) for prompt, size in zip(PROMPTS, (6, 1, 4), strict=True)]
    replies = make().sampler.sample(requests, Sampling(max_new_tokens=20, temperature=1.3))
    assert [[turn.prompt for turn in turns] for turns in replies] == [[one.prompt] * len(one.seeds) for one in requests]
    turns, stock = [turn for turns in replies for turn in turns], stock_model(model_folder())
    for turn in turns:
        assert turn.logprobs == pytest.approx(stock_logprobs(stock, turn, 1.3), abs=1e-4)
        assert not {EOS, SECOND_EOS} & set(turn.spoken_ids)
        assert turn.sampled_ids[-1] in (EOS, SECOND_EOS) if turn.stop_reason == "stop" else len(turn.sampled_ids) == 20
    assert {turn.stop_reason for turn in turns} == {"stop", "length"}


def test_a_request_repeats_itself_whatever_is_beside_it_and_no_two_rows_share_a_stream(make):
    sampler, settings = make().sampler, Sampling(max_new_tokens=12, temperature=2)
    both = sampler.sample([request(PROMPTS[0], 4, name) for name in range(2)], settings)
    (alone,) = sampler.sample([request(PROMPTS[0], 4, 1)], settings)
    assert [turn.sampled_ids for turn in alone] == [turn.sampled_ids for turn in both[1]]
    assert len({turn.sampled_ids for turns in both for turn in turns}) == 8


def test_tokens_are_drawn_as_often_as_their_logprobs_say(make):
    (turns,) = make().sampler.sample([request(PROMPTS[0], 400)], Sampling(max_new_tokens=1, top_k=3))
    counts = Counter((turn.sampled_ids, round(turn.logprobs[0], 3)) for turn in turns)
    assert len(counts) == 3
    assert all(abs(count / 400 - math.exp(logprob)) < 0.08 for (_, logprob), count in counts.items())


def test_the_learner_can_rebuild_what_the_filters_kept(make):
    made = make()
    settings = Sampling(max_new_tokens=8, temperature=0.8, top_k=10, top_p=0.7, min_p=0.05)
    (turns,) = made.sampler.sample([request(PROMPTS[1], 4)], settings)
    assert len({count for turn in turns for count in turn.choices}) > 1
    with torch.no_grad():
        (one,) = made.policy.path.passes(turns, 4)
        scored = score_tokens(made.policy.network, one.hidden, turns, 0.8).logprobs
    assert scored.tolist() == pytest.approx([value for turn in turns for value in turn.logprobs], abs=1e-4)


def test_greedy_answers_are_the_models_own(make):
    (turns,) = make().sampler.sample([request(PROMPTS[2], 2)], Sampling(max_new_tokens=1, temperature=0))
    best = int(stock_model(model_folder())(torch.tensor([PROMPTS[2].ids])).logits[0, -1].argmax())
    assert [turn.sampled_ids for turn in turns] == [(best,)] * 2


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_after_a_sync_the_new_weights_answer_a_prompt_that_was_seen_before(make, lora):
    made, requests = make(lora=lora), [request(PROMPTS[0], 2, name) for name in range(4)]
    for _ in range(3):
        for turn in (turn for turns in made.sampler.sample(requests, Sampling(max_new_tokens=3)) for turn in turns):
            with made.policy.as_stock() as model:
                assert turn.logprobs == pytest.approx(stock_logprobs(model, turn), abs=1e-4)
        with torch.no_grad():
            for weight in made.policy.trainable().values():
                weight.add_(torch.randn_like(weight) * 0.03)
        made.sampler.sync(made.policy)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_images_are_seen_and_no_placeholder_is_sampled(make, family):
    made, stock = make(vision.vision_folder(family)), vision.Stock(vision.vision_folder(family))
    pictures = (to_picture(vision.picture(0)), to_picture(vision.picture(1, width=16)))
    content = [{"type": "image"}, {"type": "text", "text": "and"}, {"type": "image"}]
    prompt = made.chat.render_messages([{"role": "user", "content": content}], pictures, "")
    (turns,) = made.sampler.sample([request(prompt, 2)], Sampling(max_new_tokens=4))
    for turn in turns:
        assert turn.logprobs == pytest.approx(stock.logprobs(turn).tolist(), abs=1e-4)
