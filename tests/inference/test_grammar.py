"""Constrained decoding: the text obeys, and scoring sees the same mask."""

import json
import re

import pytest
import torch

from steadyrl.core.errors import InputError
from tests.support.envs import Slides
from tests.support.runs import metrics
from tests.support.tiny import Recorder, train
from tests.support.vision import Stock, vision_folder


def sampled(constraint, max_new_tokens=40, env=None, **sampling):
    recorder = Recorder()
    train(
        model={"name": vision_folder()},
        env=env,
        sampling={"constraint": constraint, "max_new_tokens": max_new_tokens, **sampling},
        overrides=["run.steps=1"],
        callbacks=[recorder],
    )
    assert metrics("run")[0]["logprob_gap"] < 1e-4
    return [episode for group in recorder.groups[0] for episode in group.episodes]


def test_logprobs_are_the_stock_models_among_the_allowed_tokens():
    stock = Stock(vision_folder())
    for episode in sampled({"regex": "[x-z][0-3]"}):
        (turn,) = episode.turns
        expected = []
        for at, letters in enumerate(("xyz", "0123")):
            options = [(*turn.sampled_ids[:at], stock.tokenizer.convert_tokens_to_ids(one)) for one in letters]
            tried = [type(turn)(turn.prompt, ids, (0.0,) * len(ids), "length") for ids in options]
            logprobs = torch.stack([stock.logprobs(one)[-1] for one in tried]).detach().log_softmax(0)
            expected.append(float(logprobs[letters.index(episode.text[at])]))
        assert turn.logprobs == pytest.approx([*expected, 0.0], abs=1e-4)


@pytest.mark.parametrize("sampling", [{}, {"top_k": 3, "temperature": 0.5}, {"top_p": 0.7}], ids=str)
def test_a_json_schema_holds_with_any_filter(sampling):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 22, 333]}}, "required": ["n"]}
    schema |= {"additionalProperties": False, "x-guidance": {"whitespace_flexible": False}}
    assert {json.loads(one.text)["n"] for one in sampled({"json_schema": schema}, **sampling)} <= {1, 22, 333}


def test_a_lark_grammar_holds():
    assert all(re.fullmatch("[pq]!", one.text) for one in sampled({"lark": 'start: ("p" | "q") "!"'}))


def test_gui_actions_are_always_parseable_unless_cut_short():
    class Screen(Slides):
        actions = "gui"

        def step(self, action):
            return super().step(str(action))

    episodes = sampled("actions", 60, {"name": Screen, "max_turns": 2})
    whole = [
        e
        for one in episodes
        for e, turn in zip(one.play.exchanges, one.turns, strict=True)
        if turn.stop_reason == "stop"
    ]
    assert whole and all(exchange.action for exchange in whole)


@pytest.mark.parametrize(
    ("constraint", "env", "message"),
    [
        ({"regex": "(a"}, None, "does not compile"),
        ("actions", None, "no environment"),
        ("actions", Slides, "no `pattern`"),
    ],
)
def test_a_constraint_that_cannot_be_applied_is_never_dropped(constraint, env, message):
    with pytest.raises(InputError, match=message):
        sampled(constraint, env=env)
