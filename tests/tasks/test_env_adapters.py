"""Tools, gymnasium and a real browser as environments."""

import os
import re
from pathlib import Path

import psutil
import pytest

from steadyrl.tasks.agents.browser import MiniWob, find_browser
from steadyrl.tasks.agents.gui import PATTERN, parse_action
from steadyrl.tasks.agents.tools import ToolEnv
from tests.support.envs import stage
from tests.support.runs import largest_difference, metrics
from tests.support.tiny import train
from tests.support.vision import vision_folder

# CI sets the variable, so that a missing browser fails there.
needs_browser = pytest.mark.skipif(
    find_browser() is None and not os.environ.get("STEADYRL_REQUIRE_BROWSER"),
    reason="needs chromium and chromedriver on the PATH",
)


def add(a: int, b: int = 1) -> int:
    """The sum.

    Not shown.
    """
    return a + b


async def secret(*, task):
    return {"word": task["answer"]}


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        ("add(2, b=3)", "Result: 5"),
        ("Let's see: `add(2)`", "Result: 3"),
        ("I will call add(2)", "Result: 3"),
        ("add(2)\nResult: 9", "Result: 3"),
        ("```python\nadd(2)\nadd(7)\n```", "Result: 3\nResult: 8"),
        ("[add(2), add(7)]", "Result: 3\nResult: 8"),
        ('<tool_call>{"name": "add", "arguments": {"a": 2, "b": 2}}</tool_call>', "Result: 4"),
        ("secret(task={'answer': 'mine'})", 'Result: {"word": "tea"}'),
        ('{"name": "add", "arguments": "{\\"a\\": 7}"}', "Result: 8"),
        ('add("<think>", "</think>")', "Result: <think></think>"),
        ("add()", "Error: TypeError: add() missing 1 required positional argument: 'a'"),
    ],
)
def test_a_tool_is_called_and_its_result_or_error_shown(reply, text):
    env = ToolEnv([add, secret])
    env.reset({"answer": "tea"}, 0)
    observation = env.step(reply)
    assert (observation.text, observation.done) == (text, False)
    assert "add(a: int, b: int = 1): The sum.\nsecret()\n" in env.guidance
    env.close()


def test_a_call_is_never_evaluated_and_any_other_reply_is_the_answer():
    env = ToolEnv([add])
    assert env.step("add(open('made', 'w'))").unparseable
    assert not Path("made").exists()
    assert all(env.step(reply).done for reply in ("5", "print(5)", '{"name": "Ada"}', "<think>add(1)</think>2"))


@pytest.mark.parametrize(
    "reply",
    [
        "<think>Perhaps\nadd(1)\n",
        "I used add(2, 3) and got 5",
        "It is 5, from `add(2, 3)`.",
        "add(2, 3) gave 5",
        "Like this:\n```\nadd(2, 3)\n```\nSo 5",
        "Write `<tool_call>` to call one.",
        "sqrt(2)",
        'print("hello")',
    ],
)
def test_a_call_that_is_only_thought_of_or_quoted_does_not_run(reply):
    assert ToolEnv([add]).step(reply).done


@pytest.mark.parametrize(
    "reply",
    [
        "ad(1, 2)",
        '{"name": "plus", "arguments": {"a": 1}}',
        '{"name": "add", "arguments": {"a": 1}',
        "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
        '[TOOL_CALLS]add[ARGS]{"a": 1}',
        "add(1)\nadd(2",
        '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>\n<tool_call>{"name": "add", "arg',
    ],
)
def test_a_call_that_cannot_be_read_is_no_answer(reply):
    with stage({"tools": [add]}, rewards=[lambda completion: len(completion)]) as on:
        (episode,) = on.play(reply)
        assert (episode.outcome, episode.reward) == ("unparseable", 0)
        assert on.recorder.messages("malformed-tool-call")


def test_an_answer_that_looks_like_a_call_is_pointed_out():
    with stage({"tools": [add]}, rewards=[lambda completion: 1]) as on:
        assert on.play('weather(city="Oslo")')[0].outcome == "finished" and on.recorder.messages("unknown-tool")


def test_a_call_within_thinking_that_the_template_opened_does_not_run():
    with stage({"tools": [add]}, template="qwen3_5_think", rewards=[lambda completion: 0]) as on:
        assert len(on.play("add(1)")[0].turns) == 1
        assert len(on.play("hm</think>add(1)", "</think>2")[0].turns) == 2


@pytest.mark.parametrize(
    ("written", "typed"),
    [
        (r"C:\temp\new.txt", r"C:\temp\new.txt"),
        (r"C:\\temp\\new.txt", r"C:\temp\new.txt"),
        (r"C:\Users\bob", r"C:\Users\bob"),
        (r"cd %HOME%\notes", r"cd %HOME%\notes"),
        (r"\\server\new\tax.txt", r"\\server\new\tax.txt"),
        (r"cd C:\Program Files\node\n", "cd C:\\Program Files\\node\n"),
        (r"C:\new", r"C:\new"),
        (r"with open(p) as f:\n\tf.read()", "with open(p) as f:\n\tf.read()"),
        (r"for x in a:\nprint(x)", "for x in a:\nprint(x)"),
        (r"git add .\ngit commit\n", "git add .\ngit commit\n"),
        (r"Q:\nWhat", "Q:\nWhat"),
        (r"ls\ncat notes.txt", "ls\ncat notes.txt"),
        (r"\d+\nnext", "\\d+\nnext"),
        (r"docs\new.txt", r"docs\new.txt"),
        (r"\\server\share", r"\\server\share"),
        (r"Dear Ann,\nsay \"hi\"", 'Dear Ann,\nsay "hi"'),
    ],
)
def test_a_backslash_is_typed_as_it_was_meant(written, typed):
    for reply in (f'TYPE(text="{written}")', f'{{"action": "type", "text": "{written}"}}'):
        assert parse_action(reply).text == typed
    assert re.fullmatch(PATTERN, f'TYPE(text="{written}")')
    assert parse_action(str(parse_action(f'TYPE(text="{written}")'))).text == typed


def test_a_file_of_tools_with_a_reward_on_the_final_answer():
    Path("tools.py").write_text("from os.path import join\ndef double(n):\n    return 2 * n\ndef _hidden(): ...\n")
    with stage({"tools": "tools.py"}, {"prompt": "Twice 4?", "answer": "8"}, rewards="exact_match") as on:
        (episode,) = on.play("double(4)", "8")
        assert "tools:\ndouble(n)\nTo use" in episode.turns[0].prompt.text
        assert "Result: 8" in episode.turns[1].prompt.text
        assert (episode.rewards, episode.reward) == ({"exact_match": 1}, 1)
    with stage({"tools": "tools.py", "max_turns": 1}, rewards={"function": "regex", "args": {"pattern": "4"}}) as on:
        assert on.play("double(4)")[0].reward == 0  # a call is no answer


def test_frozen_lake_is_won_by_naming_its_actions():
    args = {"is_slippery": False, "render_mode": "ansi", "action_names": ["left", "down", "right", "up"]}
    with stage({"name": "gymnasium:FrozenLake-v1", "args": args}) as on:
        (episode,) = on.play("down", "Not up, but Down.", "right", "right", "down", "right")
        assert (episode.reward, episode.outcome) == (1, "finished")
        assert "[S]FFF" in episode.turns[0].prompt.text
        assert on.play("upwards")[0].outcome == "unparseable"


@pytest.mark.parametrize(
    ("name", "reply", "action"),
    [("CartPole-v1", "push 1", 1), ("Pendulum-v1", "9.5", [2.0]), ("Pendulum-v1", "-.5", [-0.5])],
)
def test_rewards_are_gymnasiums_own(name, reply, action):
    import gymnasium

    own = gymnasium.make(name)
    own.reset(seed=5)
    expected = sum(float(own.step(action)[1]) for _ in range(3))
    with stage({"name": lambda: gymnasium.make(name)}, {"seed": 5, "max_turns": 3}) as on:
        assert on.play(*[reply] * 3)[0].reward == pytest.approx(expected)


def centre(env, tag):
    script = f"const r = document.querySelector('#area {tag}').getBoundingClientRect();"
    script += "return [r.x + r.width / 2, r.y + r.height / 2];"
    x, y = env._env.unwrapped.instance.driver.execute_script(script)
    return f"CLICK(x={x / 160:.2f}, y={y / 210:.2f})"


@needs_browser
def test_a_real_page_is_won_by_clicking_typing_and_keys(monkeypatch):
    for name in ("TMPDIR", "MINIWOB_CHROME_BINARY", "MINIWOB_CHROMEDRIVER"):  # it sets them in its own process
        monkeypatch.setenv(name, os.environ.get(name, ""))
    env = MiniWob("enter-text")
    try:
        first = env.reset({}, 3)
        assert first.image.shape == (210, 160, 3)
        word = first.goal.split('"')[1]
        replies = [centre(env, "input"), f'TYPE("{word}x")', "KEY(Backspace)", "SCROLL(down)", centre(env, "button")]
        steps = [env.step(parse_action(reply, (160, 210))) for reply in replies]
        assert [(step.reward, step.done) for step in steps] == [(0, False)] * 4 + [(1, True)]
        assert env.reset({}, 3).goal == first.goal
        assert env.step(parse_action("KEY(nonsense)")).unparseable
        assert not env.step(parse_action('KEY("ctrl+a")')).unparseable
    finally:
        env.close()


@pytest.mark.slow
@needs_browser
def test_real_episodes_make_an_update_and_leave_no_browser_behind():
    before = set(psutil.Process().children(recursive=True))
    result = train(
        model={"name": vision_folder("qwen2_5_vl")},
        data=[{"page": "click-test"}],
        env={"name": "miniwob", "max_turns": 2, "workers": 2},
        sampling={"max_new_tokens": 32, "constraint": {"regex": r"CLICK\(x=0\.[0-9]{2}, y=0\.[0-9]{2}\)"}},
        overrides=["run.steps=1"],
    )
    (line,) = metrics("run")
    assert (line["rollouts"], line["updates"], line["endings/env_failed"], line["unparseable_share"]) == (4, 1, 0, 0)
    assert line["logprob_gap"] < 1e-4 and largest_difference(result.final, vision_folder("qwen2_5_vl")) > 0
    assert set(psutil.Process().children(recursive=True)) <= before
