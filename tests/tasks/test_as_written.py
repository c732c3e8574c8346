"""Rows reach prompts and rewards as they were written, or a message says why they cannot."""

import math
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from steadyrl.core.errors import InputError, RunError
from steadyrl.core.recipe import Data
from steadyrl.tasks.dataset import load_tasks
from steadyrl.tasks.rewards.builtin import exact_match, math_answer

ROWS = Path(__file__).parents[1] / "fixtures/rows"
MESSAGES = [{"role": "system", "content": "Say 'it'.\nNow"}, {"role": "user", "content": 'a "b"'}]


def load(source, **data):
    name = str(source) if isinstance(source, str | Path) else "<python>:train"
    return load_tasks(name, Data(train=name, **data), {name: source})


def texts(tasks):
    return [task.messages[-1]["content"] for task in tasks]


def test_yaml_answers_stay_as_typed():
    tasks = load(ROWS / "answers_retyped.yaml")
    assert [task.columns["answer"] for task in tasks] == ["yes", "no", "007", "3.10"] and not tasks.doubts


def test_other_yaml_values_keep_their_type_with_a_warning():
    Path("rows.yaml").write_text(
        "- &first {prompt: 1_000, answer: [5, true, 0.5, On], version: 3.10, shown: 2.50}\n"
        "- {<<: *first, answer: 1e3}\n"
    )
    first, second = tasks = load("rows.yaml", template="{{ content }} {{ shown }}")
    assert texts(tasks) == ["1_000 2.50"] * 2
    assert (first.columns["answer"], second.columns["answer"]) == ([5, True, 0.5, "On"], "1e3")
    assert first.columns["version"] == 3.1 and "`version: 3.10` as 3.1" in tasks.doubts[0].message


@pytest.mark.parametrize("cell", [MESSAGES, np.array(MESSAGES)], ids=["a list", "an array, as from Parquet"])
def test_messages_that_pandas_wrote_to_csv_are_messages(cell):
    pd.DataFrame({"prompt": [cell], "answer": [1]}).to_csv("rows.csv")
    assert list(load("rows.csv")[0].messages) == MESSAGES
    assert texts(load(ROWS / "messages_as_repr.csv")) == ["hi"]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
def test_every_layout_of_pandas_json_is_read(orient):
    pd.DataFrame({"prompt": ["a", "b"], "answer": ["1", "2"]}).to_json("rows.json", orient=orient)
    for tasks in (load("rows.json"), load(ROWS / "by_column.json")):
        assert [(task.prompt, task.columns["answer"]) for task in tasks] == [("a", "1"), ("b", "2")]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("stray_quotes.tsv", ":2: a quote opens a cell that runs over 2 lines"),
        ("quoted_first_word.tsv", ":2: .*Close each quote"),
        ("short_row.csv", ":2: the row has 2 cells and the header has 3"),
    ],
)
def test_a_table_that_is_ambiguous_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        load(ROWS / name)


@pytest.mark.parametrize(
    ("rows", "rules"),
    [('"Hello?,Bonjour\nA foot is 12",foot\n', ["stray-quote"]), ('"So, then\nwhat?",that\n"a\nb",c\n', [])],
)
def test_a_csv_cell_that_may_be_several_rows_gets_a_warning(rows, rules):
    Path("rows.csv").write_text("prompt,answer\n" + rows)
    assert [doubt.rule for doubt in load("rows.csv").doubts] == rules


@pytest.mark.parametrize(
    ("name", "text"),
    [("train.csv", "prompt,answer\na,007\n"), ("train.jsonl", '{"prompt": "a", "answer": "2024-01-05"}')],
)
def test_a_folder_of_text_files_keeps_its_values(name, text):
    Path("folder").mkdir()
    Path("folder", name).write_text(text)
    assert load(Path("folder").absolute())[0].columns["answer"] in ("007", "2024-01-05")


def test_a_template_gets_values_that_it_tests_or_iterates_over_with_their_type():
    Path("rows.yaml").write_text(
        "- prompt: 42\n  hint: no\n  price: 2.50\n- prompt: issue #5\n  hint: yes\n  price: 1\n"
    )
    tasks = load("rows.yaml", template="{{ content }} {{ price * 2 }}{% if hint %}!{% endif %}")
    assert texts(tasks) == ["42 5.0", "issue 2!"] and {doubt.rule for doubt in tasks.doubts} == {
        "yaml-retyped",
        "yaml-comment",
    }
    pd.DataFrame({"prompt": ["[1,2]"], "choices": [["a", "b"]]}).to_csv("rows.csv")
    assert texts(load("rows.csv", template="{{ content }} {{ choices | join('/') }}")) == ["[1,2] a/b"]
    assert texts(load(datasets.Dataset.from_dict({"n": [1]}).with_format("torch"), template="{{ n }}")) == ["1"]


@pytest.mark.parametrize(
    "cell",
    [
        "[{'role': 'user', 'content': 'a very long...",
        "[{'from': 'human', 'value': 'hi'}]",
        "[{'by': 'x', 'role': 'user', 'content': array([1])}]",
    ],
)
def test_messages_that_cannot_be_read_are_refused(cell):
    with pytest.raises(InputError, match="looks like a list of messages"):
        load([{"prompt": cell}])


HOLDERS = {
    "list": list,
    "dataset": datasets.Dataset.from_list,
    "frame": pd.DataFrame,
    "frame from Arrow": lambda rows: datasets.Dataset.from_list(rows).to_pandas(),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_no_filler_reaches_a_prompt(holder):
    rows = HOLDERS[holder]([{"prompt": "a", "n": 3, "info": {"x": 1}}, {"prompt": "b", "info": {"hint": "h"}}])
    template = "{{ content }} {{ n | default('-') }} {{ info | tojson }}{% if info.hint %}!{% endif %}"
    assert texts(load(rows, template=template)) == ['a 3 {"x": 1}', 'b - {"hint": "h"}!']
    for template, row in (("{{ n }}", 2), ("{{ info.hint }}", 1)):
        with pytest.raises(InputError, match=f"row {row}: data.template fails here"):
            load(rows, template=template)


@pytest.mark.parametrize("filler", [math.nan, pd.NA, pd.NaT, None])
def test_a_filler_is_a_missing_answer(filler):
    frame = pd.DataFrame({"prompt": ["a", "b"], "answer": pd.Series(["x", filler], dtype=object)})
    assert load(frame).first_gaps["answer"] == "data.train row 2"


@pytest.mark.parametrize("reward", [exact_match, math_answer])
@pytest.mark.parametrize(
    ("number", "text"),
    [(1e-5, "0.00001"), (1e21, "1" + "0" * 21), (4.0, "4"), (0, "0"), (-0.5, "-0.5"), (float(np.float32(0.1)), "0.1")],
)
def test_a_numeric_answer_scores_as_its_text_does(reward, number, text):
    assert reward(text, number) == reward(text, text) == 1
    assert reward("7", number) == 0


def test_a_boolean_answer_matches_in_any_letter_case():
    assert [exact_match(text, True) for text in ("true", "True", "1", "false")] == [1, 1, 0, 0]


def test_a_full_temporary_folder_is_named(monkeypatch):
    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: Path("/dev/full").open("wb", **options))  # noqa: SIM115
    with pytest.raises(RunError, match=r"No space left.*TMPDIR"):
        load([{"prompt": "a"}])
