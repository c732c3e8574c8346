from pathlib import Path

import pytest

import steadyrl
from tests.support.hub import TOKEN, hub
from tests.support.tiny import Recorder, train

PUSHING = ["run.steps=1", "run.push_to_hub=me/model"]


@pytest.fixture
def served(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with hub() as state:
        monkeypatch.setenv("HF_ENDPOINT", state.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield state


def test_final_is_pushed_in_place_of_earlier_weights_and_a_failed_push_can_be_repeated(served):
    served.files, served.commits_fail = {"README.md": b"mine", "adapter_config.json": b"{}"}, True
    with pytest.raises(steadyrl.RunError, match=r"(?s)Cannot push to me/model.*--resume"):
        train(overrides=PUSHING)
    served.commits_fail, recorder = False, Recorder()
    final = train(overrides=PUSHING, resume=True, callbacks=[recorder]).final
    assert served.files == {"README.md": b"mine"} | {file.name: file.read_bytes() for file in final.iterdir()}
    assert served.created[0].get("private") or served.created[0]["visibility"] == "private"
    assert "/commit/" in recorder.messages("pushed")[0]
    assert not any(TOKEN.encode() in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())


def test_a_wrong_token_is_found_before_training(served, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_" + "b" * 30)
    with pytest.raises(steadyrl.InputError, match=r"(?s)Cannot create me/model.*HF_TOKEN"):
        train(overrides=PUSHING)
    assert not Path("run").exists()
