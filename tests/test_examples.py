"""The recipes that a new user meets first."""

import json
from pathlib import Path

import pytest

import steadyrl
from tests.support.runs import metrics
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
