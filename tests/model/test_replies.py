"""Rewards read what the model wrote."""

import pytest
from trl.chat_template_utils import gptoss_template, qwen3_template

from tests.support.talkers import CHATML, byte_tokenizer, one_step, saved, talker, text_model
from tests.support.tiny import varied

TAGS = ["<think>", "</think>", "<answer>", "</answer>"]
ASKED = [{"prompt": [{"role": "user", "content": "?"}], "answer": "5"}]


def saying(reply, tokenizer, **sections):
    return one_step({"name": saved(talker(tokenizer, reply), tokenizer)}, **sections)


@pytest.mark.parametrize("sampling", [{}, {"stop_tokens": "</answer>"}, {"stop_strings": "</answer>"}], ids=str)
def test_tags_that_are_special_tokens_stay(sampling):
    tokenizer, text = byte_tokenizer(special=["<|im_start|>", *TAGS]), "<think>hm</think><answer>5</answer>"
    episode = saying(f"{text}<|im_end|>", tokenizer, rewards=["format"], sampling=sampling).episodes[0]
    assert (episode.text, episode.reward, episode.truncated) == (text, 1, False)


def test_tags_that_a_default_system_prompt_mentions_stay():
    tokenizer = byte_tokenizer("Answer in <|a|> and <|/a|>.\r\n" + CHATML, ["<|im_start|>", "<|a|>", "<|/a|>"])
    sections = {
        "sampling": {"stop_tokens": "<|/a|>"},
        "data": {"train": ASKED, "chat_template": tokenizer.chat_template},
    }
    assert saying("<|a|>5<|/a|>", tokenizer, **sections).episodes[0].text == "<|a|>5<|/a|>"


def test_the_marks_of_a_turn_do_not():
    template = CHATML.replace("{{ m.content }}", "<|begin|>{{ m.content }}<|done|>")
    tokenizer = byte_tokenizer(template, ["<|im_start|>", "<|begin|>", "<|done|>"])
    assert saying("<|begin|>5<|done|><|im_end|>", tokenizer, rewards=["exact_match"]).episodes[0].reward == 1


@pytest.mark.parametrize(("reply", "reward"), [("hm</think><answer>5</answer>", 1), ("hm<answer>5</answer>", 0)])
@pytest.mark.parametrize("opener", ["template", "row"])
def test_format_counts_a_tag_that_the_prompt_has_opened(opener, reply, reward):
    template = CHATML.replace("assistant\n{%", "assistant\n<think>\n{%") if opener == "template" else CHATML
    messages = ASKED[0]["prompt"] + [{"role": "assistant", "content": "<think>So"}] * (opener == "row")
    tokenizer = byte_tokenizer(template, ["<|im_start|>", *TAGS])
    model = talker(tokenizer, f"{reply}<|im_end|>")
    seen = one_step({"name": saved(model, tokenizer)}, data=[{"prompt": messages}], rewards=["format", varied])
    assert seen.episodes[0].rewards["format"] == reward and seen.episodes[0].text == reply
    assert ("template-opens-tag" in seen.rules) == (opener == "template")


def test_a_response_template_sets_thinking_apart_as_in_trl():
    tokenizer, given = byte_tokenizer(special=["<|im_start|>", *TAGS]), []
    tokenizer.response_template = qwen3_template
    rewards = ["exact_match", lambda completions, **_: given.extend(completions) or [0] * len(completions)]
    episode = saying("<think>hm</think>5<|im_end|>", tokenizer, data=ASKED, rewards=rewards).episodes[0]
    assert given[0] == [{"role": "assistant", "reasoning_content": "hm", "content": "5"}]
    assert (episode.text, episode.reward) == ("<think>hm</think>5", 1)


@pytest.mark.parametrize("response_template", [None, gptoss_template], ids=["ours", "the tokenizer's"])
@pytest.mark.parametrize(
    ("reply", "content"),
    [
        ("<|channel|>analysis<|message|>is it 4<|end|><|start|>assistant<|channel|>final<|message|>5<|return|>", "5"),
        ("<|channel|>analysis<|message|>is it 4", ""),
    ],
)
def test_channels_are_not_glued_together(reply, content, response_template):
    from tests.support.envs import stage

    template = (
        "{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
        "{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
    )
    tokenizer = byte_tokenizer(template, ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"], "<|return|>")
    tokenizer.response_template = response_template
    model = {"name": saved(text_model(tokenizer), tokenizer)}
    with stage(None, ASKED[0], model=model, rewards=["exact_match"]) as staged:
        (episode,) = staged.play(tuple(tokenizer.encode(reply)))
    assert episode.message == {"role": "assistant", "thinking": "is it 4", "content": content}
    assert (episode.text, episode.reward) == (content, content == "5")


def test_ids_in_the_vocabularys_padding_are_neither_sampled_nor_scored():
    tokenizer = byte_tokenizer()
    base = saved(text_model(tokenizer, vocab_size=1000), tokenizer)
    for trainer in ("steadyrl", "trl"):
        seen = one_step({"name": base}, [f"run.trainer={trainer}", f"run.output={trainer}"])
        assert max(id_ for episode in seen.episodes for id_ in episode.turns[0].sampled_ids) < len(tokenizer)
        assert seen.result.metrics["logprob_gap"] < 1e-4


@pytest.mark.parametrize(
    ("stop_strings", "text", "tokens"), [(["cd", "é"], "abcd", 4), (["é"], "abcdé", 6), (["x"], "abcdéx", 7)]
)
def test_a_stop_string_ends_the_reply_and_stays_in_it(stop_strings, text, tokens):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["xy"])
    seen = saying("abcdéxyz<|im_end|>", tokenizer, sampling={"stop_strings": stop_strings})
    (turn,) = seen.episodes[0].turns
    assert (seen.episodes[0].text, len(turn.sampled_ids), turn.stop_reason) == (text, tokens, "stop_string")
    assert seen.result.metrics["truncated_share"] == 0
