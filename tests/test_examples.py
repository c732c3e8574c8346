"""The recipes that a new user meets first."""

import json
from pathlib import Path

import pytest

import steadyrl
from tests.support.envs import templated_model
from tests.support.runs import metrics
from tests.support.servers import free_port, serving
from tests.support.vision import vision_folder

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("recipe", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_check_finds_no_fault_in_an_example(recipe):
    assert [finding.message for finding in steadyrl.check(recipe).findings if finding.severity != "note"] == []


@pytest.mark.slow
def test_the_notebooks_cells_run_on_a_tiny_qwen3_5(capsys, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)  # that kernel takes no tiny layers
    rows = EXAMPLES / "gsm8k-sample.jsonl"
    overrides = [f"data.train={rows}", f"data.eval={rows}", "data.subset=null", "model.dtype=float16"]
    overrides += ["sampling.max_new_tokens=6", "run.steps=2", "algorithm.entropy_coef=0.01", "run.output=run"]
    tiny = {"RECIPE": EXAMPLES / "qlora-qwen3.5.yaml", "MODEL": str(vision_folder("qwen3_5")), "OVERRIDES": overrides}
    names = {}
    for cell in json.loads((EXAMPLES / "qlora-qwen3.5.ipynb").read_text())["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "code" and not source.startswith("%pip"):
            exec(source, names)
        if cell["metadata"].get("tags") == ["parameters"]:
            assert (EXAMPLES / names["RECIPE"]) == tiny["RECIPE"]
            names |= tiny
    assert [(line["updates"], line["loss_scale"] > 0, line["grad_norm"] > 0) for line in metrics("run")] == [
        (1, True, True)
    ] * 2
    printed = capsys.readouterr().out
    assert "step 2: held-out reward" in printed and "What is 17 * 23?" in printed


def one_small_step(example, *overrides):
    small = ["run.steps=1", "run.output=run", "batch.prompts_per_step=2", "batch.group_size=2", "data.eval=null"]
    return steadyrl.train(EXAMPLES / f"{example}.yaml", [*small, *overrides], quiet=True).metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "reply"),
    [
        ("agent", r'lookup\("(Ada|Ben)"\)'),
        ("native-tools", r'<tool_call>\{"name": "lookup", "arguments": \{"name": "(Ada|Ben)"\}\}</tool_call>'),
        ("mcp", r'<tool_call>\{"name": "lookup", "arguments": \{"name": "(Ada|Ben)"\}\}</tool_call>'),
        ("counter", r'<tool_call>\{"name": "add", "arguments": \{"amount": [12]\}\}</tool_call>'),
    ],
)
def test_an_example_with_tools_runs_its_calls(example, reply):
    overrides = [f"model.name={templated_model('qwen3')}", f"sampling.constraint.regex={reply}", "env.workers=2"]
    line = one_small_step(example, *overrides, "sampling.max_new_tokens=90")
    assert line["turns"] >= 3 and line["rollouts_unscored"] == line["unparseable_share"] == 0
    assert "rror" not in Path("run/episodes/step-000001.jsonl").read_text().replace('"error": null', "")


@pytest.mark.slow
def test_the_openenv_example_runs():
    with serving(EXAMPLES / "guess/server.py") as url:
        line = one_small_step(
            "openenv", f"model.name={templated_model('smollm2')}", f"env.name=openenv:{url}", "env.workers=2"
        )
    assert line["turns"] > 1 and line["rollouts_unscored"] == line["unparseable_share"] == 0


@pytest.mark.slow
def test_the_desktop_example_learns_from_one_machine_while_the_other_is_down():
    with serving(EXAMPLES / "desktop/server.py") as url:
        instances = json.dumps([{"url": f"http://127.0.0.1:{free_port()}"}, {"url": url}])
        overrides = [f"model.name={vision_folder('qwen2_5_vl')}", "model.vision.max_pixels=1024", "batch.group_size=8"]
        line = one_small_step("desktop", f"env.instances={instances}", *overrides)
    assert (line["rollouts"], line["rollouts_unscored"]) == (16, 0) and 0 < line["reward"] < 1 and line["grad_norm"] > 0
    assert "instance-down" in Path("run/findings.jsonl").read_text()
