"""An agent's tasks, prompts and actions."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadyrl import Action, build_agent_messages, parse_action
from steadyrl.core.errors import InputError
from steadyrl.core.recipe import Data
from steadyrl.core.recipe_file import load_recipe
from steadyrl.tasks.agents import gui
from steadyrl.tasks.agents.rules import read_rules
from steadyrl.tasks.dataset import load_tasks

CLICK = Action("click", 0.29, 1.0, (29, 49))


def test_the_messages_are_a_system_prompt_then_image_goal_history_and_guidance():
    system, user = build_agent_messages("Open {actions}", ["WAIT()", "DONE()"])
    assert system == {"role": "system", "content": gui.SYSTEM}
    text = f"Goal: Open {{actions}}\n\nPrevious actions:\nWAIT()\nDONE()\n\n{gui.GUIDANCE}"
    assert user == {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}


def test_the_history_is_as_short_as_in_training():
    assert build_agent_messages("a", [CLICK] * 7, images=["screen"]) == build_agent_messages("a", [str(CLICK)] * 4)


def test_the_wording_can_be_replaced():
    wording = {"system": "", "goal": "Ziel {}: {instruction}", "history": "", "guidance": "Los."}
    assert build_agent_messages("a", ["WAIT()"], observation="b", images=0, wording=wording) == [
        {"role": "user", "content": [{"type": "text", "text": "Ziel {}: a\n\nb\n\nLos."}]}
    ]


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("CLICK(x=0.29, y=1.00)", CLICK),
        ("I will click(.29,1)", CLICK),
        ('{"action": "Click", "coordinate": [0.29, 1]}', CLICK),
        ("Thought: not DONE() yet.\nAction: CLICK(Y=1, X=0.29) and then WAIT()", CLICK),
        ("<think>WAIT()</think>I won't WAIT(), so DONE()", Action("done")),
        ('TYPE(text="a) \\"CLICK(0, 0)\\" é")', Action("type", text='a) "CLICK(0, 0)" é')),
        ("KEY(Enter)", Action("key", key="Enter")),
        ('SCROLL("Down")', Action("scroll", 0.5, 0.5, (50, 25), direction="down")),
        *((reply, None) for reply in ("", "done", "CLICK(x=0.XX, y=0.XX)", "CLICK(x=120, y=30)", "CLICK(x=0.5")),
        *((reply, None) for reply in ("CLICK(True, 0)", "TYPE()", "SCROLL(left)", "TYPE(open('made', 'w'))")),
        *((reply, None) for reply in ("right click(0, 0)", 'CLICK(0, 0, button="right")', "SCROLL(down, amount=5)")),
        ("CLICK(" * 5000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_replies_are_read_in_the_real_screenshots_pixels(reply, action):
    assert parse_action(reply, (100, 50)) == action
    assert not Path("made").exists()


@given(st.from_regex(gui.PATTERN, fullmatch=True, alphabet=st.characters(exclude_categories=["Cs"])))
def test_whatever_the_constraint_allows_is_an_action_that_reads_back(reply):
    action = parse_action(reply, (7, 9))
    assert action is not None
    assert parse_action(str(action), (7, 9)) == action


@given(
    st.lists(st.sampled_from([*"(){}[]\"'\\,=:\n\0", "CLICK(", "TYPE(", '{"name"', "x", "1e999", "**"])).map("".join)
)
def test_no_reply_raises(reply):
    assert isinstance(parse_action(reply, (1, 1)), Action | None)


def test_each_example_in_the_guidance_passes_the_constraint():
    assert all(re.fullmatch(gui.PATTERN, line) for line in gui.GUIDANCE.splitlines()[1:])


def from_folder(**files):
    for name, text in files.items():
        (path := Path("tasks", name.replace("__", "/").replace("_", "."))).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return load_tasks(str(Path("tasks").absolute()), Data(train="tasks"), {}, agent=True)


def test_a_folder_of_yaml_files_is_read_whole_and_in_order():
    tasks = from_folder(
        b_YML="\ufeffname: Close it\r\nmax_steps: 4\r\nmilestones: [a, {name: b, reward: 2}]\r\n",
        a_yaml="prompt: Open it\nname: opening\nimage: ubuntu:22.04\n",
        more__c_yaml="- {instruction: One}\n- {page: two, seed: 7}\n",
        notes_md="not a task",
        files__people_csv="name\nAnn\n",
    )
    assert [task.prompt for task in tasks] == ["Open it", "Close it", "One", ""]
    assert (tasks[1].columns["id"], Path(tasks[3].place).name) == ("b", "c.yaml:2")
    rules = read_rules(tasks[1].columns)
    assert (rules.max_turns, [(one.name, one.reward) for one in rules.milestones]) == (4, [("a", 0.25), ("b", 2)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt: [a", "not valid YAML"),
        ("", "should hold `key: value`"),
        ("model: m\ndata: d", "is a recipe"),
        ("max_turns: 0", "max_turns is 0"),
        ("seed: soon", "seed is 'soon'"),
        ("milestones: [{reward: 1}]", "should look like"),
        ("milestones: [a, a]", "same name"),
        ("milestones: [{name: a, pattern: '('}]", "no regular expression"),
    ],
)
def test_a_bad_task_file_is_named_and_never_skipped(text, message):
    with pytest.raises(InputError, match=rf"b\.yaml.*{message}"):
        from_folder(a_yaml="prompt: fine", b_yaml=text)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": {"max_turns": 3}}, "give either name"),
        ({"env": {"tools": "t.py"}}, "rewards is missing"),
        ({"env": {"name": "e.py", "max_turn": 3}}, r"Did you mean env\.max_turns"),
        ({"env": {"name": "e.py", "args": {"api_key": "x"}}}, "looks like a secret"),
        ({"env": {"name": "e.py", "wording": {"goal": "Goal:"}}}, r"should hold \{instruction\}"),
        ({"env": "e.py", "sampling": {"constraint": "[A-C]"}}, "should be actions, or a mapping"),
        ({"env": "e.py", "sampling": {"constraint": {"regexp": "a"}}}, r"Did you mean sampling\.constraint\.regex"),
    ],
)
def test_a_bad_env_section_is_explained(settings, message):
    with pytest.raises(InputError, match=message):
        load_recipe(settings=[{"model": "m", "data": "d"}, settings])
