"""A demonstration's ids: against the chat template's own, and against the episodes that it was exported from."""

import json
from dataclasses import replace
from pathlib import Path

import datasets
import openai
import pytest

import steadyrl
from steadyrl.core.errors import InputError
from steadyrl.core.files import to_json
from steadyrl.model.merged_sequence import merge_turns
from steadyrl.model.reply_writer import ReplyWriter
from steadyrl.rollout.demonstrations import DemonstrationPlayer
from steadyrl.tasks.demonstrations import Demonstration
from steadyrl.training.records import episode_records, logged_images
from tests.model.test_templates import TEMPLATES, TOKENIZERS, make_chat
from tests.support import vision
from tests.support.envs import Slides, stage
from tests.support.processes import Command
from tests.support.runs import read_lines
from tests.support.tiny import ROWS, Recorder, model_folder, train

ASKED = {"role": "user", "content": "hi"}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}


def says(text, **more):
    return {"role": "assistant", "content": text, **more}


def add(a: int) -> str:
    """Adds one.

    Args:
        a: A number.
    """
    return str(a + 1)


def played(*rows, env=None, **sections):
    """Takes rows, or one file or dataset. For each row, its turns as the text of the prompt and of the reply."""
    source = list(rows) if isinstance(rows[0], dict) else rows[0]
    defaults = {"template": "smollm2", "rewards": ["format"], "warm_start": {"data": source}}
    with stage(env, **defaults | sections) as on:
        spell = on.setup.chat.replies.spell
        return [[(spell(one.prompt.ids), spell(one.sampled_ids)) for one in turns] for turns in turns_of(on.setup)]


def turns_of(setup):
    return [DemonstrationPlayer(setup.tools).turns(Demonstration.of(row)) for row in setup.demonstrations]


@pytest.mark.slow
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_under_every_template_a_reply_has_the_templates_ids_and_reads_back(kind):
    exact = 0
    for name, template in TEMPLATES.items():
        chat = make_chat(template, TOKENIZERS[kind])
        prompt, whole = chat.render_messages([ASKED], (), name), chat.trial([ASKED, says("ok go")], is_over=True)
        ids = ReplyWriter(chat).ids(says("ok go"))
        text = chat.replies.spell(ids)
        assert [id_ in chat.stop_ids for id_ in ids] == [False] * (len(ids) - 1) + [True], name
        assert text.count("ok go") == 1 and (prompt.text + text).count("<think>") <= 1, name
        assert "<think>" not in prompt.text + text or (prompt.text + text).count("</think>") == 1, name
        own = chat.encode(whole)
        if own[: len(prompt.ids)] == prompt.ids:
            assert own[len(prompt.ids) :][: len(ids) - 1] == ids[:-1], name
            exact += 1
    assert exact > len(TEMPLATES) / 2


@pytest.mark.slow
@pytest.mark.parametrize("content", ["<think>\nhm so\n</think>\n\nok", "hm so</think>ok"])
def test_no_template_loses_a_replys_thinking(content):
    for name, template in TEMPLATES.items():
        chat = make_chat(template)
        prompt = chat.trial([ASKED])
        if prompt.rstrip().endswith("</think>"):
            with pytest.raises(ValueError, match="turns thinking off"):
                ReplyWriter(chat).ids(says(content))
            continue
        text = prompt + chat.replies.spell(ReplyWriter(chat).ids(says(content)))
        assert text.count("<think>") <= 1 and text.count("</think>") == 1, name
        assert text.index("hm so") < text.index("</think>") < text.rindex("ok"), name


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_6", "llama3_1", "glm4moe", "gptoss"])
def test_a_models_own_tool_calls_give_the_prompts_and_ids_of_a_real_episode(template):
    row = {"messages": [ASKED, CALL, {"role": "tool", "content": "2"}, says("Two."), ASKED]}
    with stage(None, {"prompt": "hi"}, template=template, tools=[add], rewards=["format"], warm_start=[row]) as on:
        (turns,) = turns_of(on.setup)
        (episode,) = on.play(*(turn.sampled_ids for turn in turns))
    assert episode.play.exchanges[0].action == "add(a=1)" and "Two." in episode.text
    assert [one.prompt.ids for one in episode.turns] == [one.prompt.ids for one in turns]
    assert len(merge_turns(turns)) == 1 and "Adds one." in turns[0].prompt.text


def agent(task, endpoint):
    with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        messages = [{"role": "system", "content": "Mine."}, ASKED, says("an example"), ASKED]
        for _ in range(2):
            reply = client.chat.completions.create(model=endpoint.model, messages=messages).choices[0].message
            messages += [says(reply.content), {"role": "user", "content": "more"}]
        client.chat.completions.create(model=endpoint.model, messages=[{"role": "user", "content": "anew"}])
    return 1.0


class Finishes(Slides):
    def step(self, reply):
        return replace(super().step(reply), done=reply == "three")


@pytest.mark.parametrize(
    "sections",
    [
        {"rewards": ["format"], "task": {"prompt": "look", "image": vision.picture(1)}},
        {"env": {"name": Finishes}},
        {"env": {"name": Finishes, "context": "fresh"}},
        {"env": {"agent": agent}, "template": "smollm2"},
    ],
    ids=["one turn", "transcript", "fresh", "agent"],
)
def test_an_exported_episode_is_trained_on_the_very_ids_and_images_that_it_had(sections):
    sections = sections | {"data": {"template": "Q: {{ content }}", "system_prompt": "Be good."}}
    sections["data"]["train"] = [sections.pop("task", {"prompt": "Do it."})]
    with stage(**sections) as on:
        (episode,) = on.play("one", "two", "three")
        Path("run/episodes/images").mkdir(parents=True)
        Path("run/run.json").touch()
        Path("run/recipe.yaml").write_text(json.dumps(on.setup.recipe.model_dump(mode="json")))
        Path("run/episodes/step-000001.jsonl").write_text(to_json(next(episode_records(1, [on.group]))) + "\n")
        for name, content in logged_images([on.group]).items():
            Path("run/episodes", name).write_bytes(content)
    steadyrl.export_demonstrations("run", "demos.jsonl", min_reward=0)
    with stage(**sections, warm_start="demos.jsonl") as on:
        turns = [turn for row in turns_of(on.setup) for turn in row]

    def seen(turn):
        return turn.prompt.ids, turn.sampled_ids, [image.digest for image in turn.prompt.images]

    assert list(map(seen, turns)) == list(map(seen, episode.turns))


@pytest.mark.slow
def test_the_command_exports_the_best_training_episodes_and_never_overwrites():
    train("run", ["sampling.max_new_tokens=40"], data={"train": ROWS[:2], "eval": ROWS[2:]})
    logged = [line for path in Path("run/episodes").glob("step-*") for line in read_lines(path)]
    assert (
        Command("demonstrations", "run", "--output", "demos.jsonl", "--min-reward", "0.1", "--per-task", "1").wait()
        == 0
    )
    for task, row in enumerate(read_lines("demos.jsonl")):
        rewards = {
            one["completion"]: one["reward"] for one in logged if (one["task"], one["outcome"]) == (task, "finished")
        }
        assert row["prompt"][0]["content"] == ROWS[task]["prompt"]
        assert rewards[row["completion"][0]["content"]] == max(rewards.values())
    assert task == 1 and train("next", ["run.steps=0"], warm_start="demos.jsonl").final.exists()
    with pytest.raises(InputError, match="already exists"):
        steadyrl.export_demonstrations("run", "demos.jsonl")
    with pytest.raises(InputError, match=r"None of the 24 episodes(?s:.*)24 with a reward below 2"):
        steadyrl.export_demonstrations("run", "none.jsonl", min_reward=2)


def test_every_form_of_a_row_gives_the_prompt_of_the_task_and_one_end_of_turn():
    data = {"train": ROWS, "template": "Q: {{ content }} Go.", "system_prompt": "S"}
    forms = [
        {"prompt": "hi", "completion": "42"},
        {"Prompt": "hi", "Completion": 42},
        {"prompt": [ASKED], "completion": [says("42<|im_end|>\n")]},
        {"messages": json.dumps([ASKED, says([{"type": "text", "text": "42"}])])},
        {"messages": [{"Role": "User", "Content": "Q: hi Go."}, says("42"), ASKED]},
    ]
    prompt = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ: hi Go.<|im_end|>\n<|im_start|>assistant\n"
    assert played(*forms, data=data) == [[(prompt, "42<|im_end|>")]] * len(forms)
    Path("demos.csv").write_bytes(b"\xef\xbb\xbfMy rows\r\nPROMPT;Completion\r\n\r\nhi;42\r\n")
    assert played("demos.csv", data=data) == [[(prompt, "42<|im_end|>")]]


def test_a_templates_words_inside_a_question_and_json_in_an_answer_are_only_text():
    answer = '[{"from": "paris", "role": "ceo"}]'
    rows = (
        {"messages": [{"role": "user", "content": "x = 2, so x+1"}, says(answer)]},
        {"prompt": "x = 2, so x+1", "completion": answer},
    )
    for ((prompt, reply),) in played(*rows, data={"train": ROWS, "template": "{{ content }} ="}):
        assert "x+1 =<|im_end|>" in prompt and reply == f"{answer}<|im_end|>"


def test_only_the_replies_that_are_meant_are_trained():
    rows = [
        {"messages": [says("Welcome"), ASKED, says("bad", weight=0), ASKED, says("good")]},
        {"prompt": [ASKED, says("example"), ASKED], "completion": "good"},
        {"prompt": [ASKED, says("It is")], "completion": " good"},
    ]
    assert [[reply.strip() for _, reply in turns] for turns in played(*rows)] == [["good<|im_end|>"]] * 3
    assert played(rows[1] | {"prompt": "1+1="}, data={"train": ROWS, "chat": False}) == [[("1+1=", "good<|im_end|>")]]


def test_a_dataset_does_not_lend_one_rows_keys_to_another():
    other = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"b": 2}}}]}
    rows = [{"messages": [ASKED, other]}, {"messages": [ASKED, json.loads(json.dumps(other).replace('"b"', '"a"'))]}]
    assert played(datasets.Dataset.from_list(rows), template="qwen2_5") == played(*rows, template="qwen2_5")


def test_an_env_that_reads_text_words_a_prompt_once_and_shows_results_as_it_does():
    env, replies = {"tools": [add]}, [says("add(1)"), {"role": "tool", "content": "2"}, says("2")]
    with stage(env, {"prompt": "hi"}, template="smollm2", rewards=["format"]) as on:
        (episode,) = on.play("add(1)", "2")
    expected = [[(turn.prompt.text, on.setup.chat.replies.spell(turn.sampled_ids)) for turn in episode.turns]]
    assert played({"messages": [ASKED, *replies]}, env=env) == expected
    assert played({"messages": [*episode.shown[0].prompt, *episode.shown[0].completion]}, env=env) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "hi"}, "needs `messages`, or `prompt` and `completion`"),
        ({"prompt": "hi", "completion": ""}, "this row fills are: prompt"),
        ({"conversations": [{"from": "human", "value": "hi"}]}, "fills are: conversations"),
        ({"messages": "hi"}, "should be a list of messages"),
        ({"messages": [ASKED]}, "nothing to learn"),
        ({"messages": [ASKED, {"role": "bot", "content": "a"}]}, "message 2 is"),
        ({"messages": [ASKED, says(" ")]}, "is empty"),
        ({"messages": [ASKED, says("a"), says("b")]}, "two assistant messages"),
        ({"messages": [ASKED, says("a", weight=0.5)]}, "weight of 0.5"),
        ({"messages": [ASKED, says("a<|im_end|>b")]}, r"holds <\|im_end\|>"),
        ({"messages": [ASKED, says("a", reasoning_content="hm")]}, "leaves 'hm' out"),
        ({"messages": [ASKED, says("a\ud83d")]}, "surrogates not allowed"),
        ({"messages": [ASKED, CALL]}, "leaves 'add' out"),
        ({"messages": [ASKED, says("", tool_calls=[{"name": "add", "arguments": "{"}])]}, "should look like"),
        ({"messages": [ASKED, says([{"type": "image"}])]}, "holds an image"),
        ({"messages": [ASKED, says("a" * 9000)]}, "the model's context holds 8192"),
        ({"prompt": "hi", "completion": "a", "image": "absent.png"}, "absent.png"),
    ],
)
def test_a_bad_demonstration_is_refused_with_its_row(row, message):
    Path("demos.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b"}) + "\n" + json.dumps(row))
    with pytest.raises(InputError, match=rf"demos\.jsonl:2: .*{message}"):
        played("demos.jsonl")


@pytest.mark.parametrize(
    ("env", "reply", "message"),
    [
        ({"tools": [add]}, says("sum(1)"), "calls sum, which is none of the tools"),
        ({"tools": [add]}, CALL, "reads calls as text"),
        ({"tools": [add], "tool_format": "native"}, says("", tool_calls=[{"name": "sum"}]), "calls sum, which is none"),
    ],
)
def test_a_call_that_no_episode_could_make_is_refused(env, reply, message):
    with pytest.raises(InputError, match=message):
        played({"messages": [ASKED, reply, {"role": "tool", "content": "2"}, says("2")]}, env=env, template="qwen2_5")


def test_long_demonstrations_are_dropped_on_request_and_warned_of():
    seen, rows = Recorder(), [{"prompt": "a", "completion": "b" * size} for size in (3, 20, 300)]
    train(overrides=["data.overlong=drop"], model={"name": model_folder()}, warm_start=rows, callbacks=[seen])
    assert seen.plan.warm_start.demonstrations == 2 and "row 3" in seen.messages("rows-dropped")[0]
    assert "row 2" in seen.messages("long-demonstrations")[0]
