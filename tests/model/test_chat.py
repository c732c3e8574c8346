import pytest

from steadyrl.core.episodes import Task
from steadyrl.core.errors import InputError
from steadyrl.model.chat import Chat
from steadyrl.model.info import read_model_info
from tests.support.tiny import BOS, EOS, SECOND_EOS, SYMBOLS, TEMPLATE, make_recipe, model_folder


def make_chat(template=TEMPLATE, stop_tokens=(), **data):
    recipe = make_recipe(model={"name": str(model_folder(template=template))}, data=data)
    return Chat(read_model_info(recipe.model), recipe.data, stop_tokens)


def task(*pairs):
    return Task(0, "tasks.jsonl:7", "", tuple({"role": role, "content": text} for role, text in pairs), {})


@pytest.mark.parametrize(
    ("options", "text", "rendered"),
    [
        ({}, "hi", "<s>user:hi\nassistant:"),
        ({"chat": False}, "hi", "<s>hi"),
        ({"template": None}, "hi", "<s>hi"),
        ({"template": None}, "<s>hi", "<s>hi"),
        ({"chat_template": "<s>{{ tag }}{{ messages[0].content }}", "chat_template_args": {"tag": "q"}}, "a", "<s>qa"),
    ],
)
def test_a_prompt_has_one_bos_and_its_ids_spell_its_text(options, text, rendered):
    prompt = make_chat(**options).render(task(("user", text)))
    assert prompt.text == rendered == "".join(SYMBOLS[token] for token in prompt.ids)
    assert prompt.ids.count(BOS) == 1


def test_a_begun_reply_is_continued():
    assert make_chat().render(task(("user", "hi"), ("assistant", "so"))).text == "<s>user:hi\nassistant:so"


def test_every_declared_stop_id_is_honoured():
    assert make_chat(stop_tokens=["\n"]).stop_ids == {EOS, SECOND_EOS, SYMBOLS.index("\n")}
    with pytest.raises(InputError, match="'ab', which is 2 tokens"):
        make_chat(stop_tokens=["ab"])


@pytest.mark.parametrize(
    ("options", "pairs", "message"),
    [
        ({"template": None}, [("user", "a"), ("assistant", "b"), ("user", "c")], "no chat template"),
        ({"chat_template": "{{ raise_exception('roles must alternate') }}"}, [("user", "a")], "roles must alternate"),
        ({}, [("user", "\ud800")], "surrogates"),
    ],
)
def test_a_row_that_cannot_be_rendered_is_named(options, pairs, message):
    with pytest.raises(InputError, match=f"tasks.jsonl:7: .*{message}"):
        make_chat(**options).render(task(*pairs))


def test_the_length_limit_is_exact():
    chat, row = make_chat(), task(("user", "a" * 50))
    tokens = len(chat.render(row).ids)
    assert (chat.length_if_over(row, tokens), chat.length_if_over(row, tokens - 1)) == (None, f"{tokens} tokens")


def test_a_huge_prompt_is_refused_after_a_part_of_it_is_tokenized(monkeypatch):
    chat, lengths = make_chat(), []
    encode = chat.tokenizer.encode
    monkeypatch.setattr(chat.tokenizer, "encode", lambda text, **kw: lengths.append(len(text)) or encode(text, **kw))
    assert chat.length_if_over(task(("user", "a" * 15_000_000)), 2000) == "15,000,019 characters"
    assert sum(lengths) < 50_000
