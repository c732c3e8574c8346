import json
import re
import tracemalloc
from pathlib import Path

import pytest

from steadyrl.core.errors import InputError
from steadyrl.core.recipe import Data
from steadyrl.tasks.dataset import load_tasks

ROWS = [{"prompt": 'Café, "two";\nlines', "answer": "007"}, {"prompt": "b", "answer": "1,5"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CSV = 'prompt,answer\n"Café, ""two"";\nlines",007\nb,"1,5"\n'


def load(name, content=None, encoding="utf-8", **data):
    if content is not None:
        Path(name).write_bytes(content.encode(encoding))
    return load_tasks(name, Data(train=name, **data), {})


def as_rows(tasks):
    return [{"prompt": task.prompt, "answer": task.columns["answer"]} for task in tasks]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n".join(LINES)),
        ("a.JSONL", "\n\n".join(LINES) + "\n \n"),
        ("a.json", "\n".join(LINES)),
        ("a.json", json.dumps(ROWS)),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": ROWS}, indent=2)),
        ("a.json", json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]})),
        ("a.jsonl", "\n".join(LINES).replace('"prompt"', '"Prompt"').replace('"answer"', '"ANSWER"')),
        ("a.csv", CSV),
        ("a.csv", "My tasks, exported today\n\n" + CSV + ",\n\n"),
        ("a.csv", "Prompt\n" + CSV),
        ("a.csv", CSV.replace("prompt,answer", " Prompt , ANSWER").replace("007", " 007 ")),
        ("a.csv", 'sep=;\nprompt;answer;;\n"Café, ""two"";\nlines";007;;\nprompt;answer;;\nb;1,5;;\n'),
        ("a.csv", ',prompt,answer\n0,"Café, ""two"";\nlines",007\n1,b,"1,5"\n'),
        ("a.tsv", 'answer\tprompt\n007\t"Café, ""two"";\nlines"\n1,5\tb\n'),
    ],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_files_give_the_same_tasks_however_they_were_saved(name, content, encoding, newline):
    assert as_rows(load(name, content.replace("\n", newline), encoding)) == ROWS


def test_a_table_of_one_column_keeps_its_commas():
    assert [task.prompt for task in load("a.csv", 'prompt\nyes, or no?\n"a, b"\n')] == ["yes, or no?", "a, b"]
    assert len(load("a.csv", "prompt\nfirst\nDefine: quick, prompt, fast\n")) == 2


def test_parquet_files_and_dataset_folders_with_splits(tmp_path):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet("a.parquet")
    datasets.DatasetDict(train=dataset.select([0]), test=dataset).save_to_disk("saved")
    Path("hub").mkdir()
    dataset.select([1]).to_parquet("hub/train.parquet")
    dataset.to_parquet("hub/test.parquet")
    for source in ("a.parquet", "saved@test", "hub@test"):
        assert as_rows(load(str(tmp_path / source))) == ROWS
    assert as_rows(load(str(tmp_path / "hub"))) == ROWS[1:]
    with pytest.raises(InputError, match=r"no split called tset\. Did you mean test"):
        load(str(tmp_path / "saved@tset"))


def test_a_hub_name_is_passed_on_with_its_subset_and_split(monkeypatch):
    datasets, asked = pytest.importorskip("datasets"), []
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, split: asked.append((*args, split)) or ROWS)
    assert as_rows(load("openai/gsm8k@test[:2]", subset="main")) == ROWS
    assert asked == [("openai/gsm8k", "main", "test[:2]")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", None, "does not exist"),
        ("a.jsonl", "\n", "holds no rows"),
        ("a.csv", "prompt,answer\n", "holds no rows"),
        ("a.txt", "hello", "Cannot tell the format"),
        ("a.parquet", "hello", "as Parquet"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"', "a.jsonl:3: not valid JSON"),
        ("a.jsonl", '{"prompt": "a",\n{"prompt": "b"}', "not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n[1]', "a.jsonl:2: a row should be an object"),
        ("a.jsonl", '{"prompt": "a"}\n{"promt": "b"}', "a.jsonl:2: the row has no 'prompt' column"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": " "}', "a.jsonl:2: the prompt is empty"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": null}', "a.jsonl:2: the prompt is empty"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": 7}', "a.jsonl:2: prompt is 7"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "two different values"),
        ("a.jsonl", '{"prompt": [{"from": "human", "value": "a"}]}', "a.jsonl:1: message 1"),
        ("a.jsonl", '{"prompt": "a", "images": ["b.png"]}', "b.png does not exist"),
        ("a.jsonl", '{"prompt": "a", "b": ' + "[" * 99 + "]" * 99 + "}", "nested over 64 levels"),
        ("a.json", "[" * 100_000, "nested over 64 levels"),
        ("a.json", '[{"prompt": "a"}, {"prompt": []}]', "a.json row 2: the prompt is an empty list"),
        ("a.csv", "question,answer\na,b\n", "data.prompt_column"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns"),
        ("a.csv", 'prompt,answer\n"a\nb",c\nd,e,f\n', "a.csv:4: the row has 3 cells"),
        ("a.csv", 'prompt,answer\n"a,b\nc,d\n', "a.csv:2: unexpected end of data"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_data_is_named(name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(name, content)


def test_another_encoding_is_not_guessed():
    with pytest.raises(InputError, match="not UTF-8"):
        load("a.csv", CSV, "cp1252")


def messages(row, **data):
    (task,) = load("a.jsonl", json.dumps(row), **data)
    return [(message["role"], message["content"]) for message in task.messages]


def test_prompt_column_system_prompt_and_template():
    options = {"prompt_column": "q", "system_prompt": "be brief", "template": "{{ content | trim }} in {{ unit }}"}
    assert messages({"q": " 2+2 ", "unit": "cm"}, **options) == [("system", "be brief"), ("user", "2+2 in cm")]
    chat = [{"role": "system", "content": "own"}, {"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    assert messages({"q": chat, "unit": "cm"}, **options) == [("system", "own"), ("user", "hi in cm")]
    assert messages({"prompt": json.dumps(chat)}) == [("system", "own"), ("user", "hi")]


def test_a_template_file_can_build_the_prompt_from_other_columns_and_data_stays_text():
    Path("t.jinja").write_text("{{ a }} + {{ b }}\n")
    assert messages({"a": "{{ 7 * 7 }}", "b": 2}, template="t.jinja") == [("user", "{{ 7 * 7 }} + 2")]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ questoin }}", "a.jsonl:1: data.template fails here: 'questoin' is undefined"),
        ("{{ content.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "not valid Jinja"),
        ("Solve {prompt}", "uses no column"),
    ],
)
def test_bad_templates(template, message):
    with pytest.raises(InputError, match=message):
        messages({"prompt": "a"}, template=template)


@pytest.mark.slow
def test_rows_are_not_held_in_memory():
    Path("big.jsonl").write_text((json.dumps({"prompt": "x" * 1000}) + "\n") * 10_000)
    tracemalloc.start()
    tasks = load("big.jsonl")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(tasks), tasks[9999].place) == (10_000, "big.jsonl:10000")
    assert peak_bytes < 1_000_000
