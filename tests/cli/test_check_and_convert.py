"""`check` and `convert` as whole processes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


def run(*arguments):
    done = subprocess.run([sys.executable, "-m", "steadyrl", *arguments], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout, done.stderr


@pytest.fixture(autouse=True)
def configs(_in_a_scratch_folder):
    Path("configs").mkdir()
    Path("configs/good.yaml").write_text("num_generations: 4\nmax_prompt_length: 5\n")
    Path("configs/bad.yaml").write_text("# sizes\nnum_generations: 3\n")
    Path("configs/other.yaml").write_text("per_device_train_batch_size: 3\n")


def test_the_json_holds_the_contract():
    code, out, _ = run("check", "configs/bad.yaml", "--devices", "1", "--rows", "9", "--json")
    result = json.loads(out)
    assert (code, result["framework"], result["ok"], result["plan"]["rollouts_per_step"]) == (1, "trl", False, 8)
    (finding,) = result["findings"]
    assert finding.pop("message") and "num_generations to 2 or 4" in finding.pop("fix")
    assert finding == {"rule": "indivisible", "severity": "error", "file": "configs/bad.yaml", "line": 2}


def test_the_text_shows_arithmetic_and_origins_and_control_characters_stay_text():
    overrides = ["gradient_accumulation_steps=2", "loss_type=\x1b[2J"]
    code, out, _ = run("check", "configs/good.yaml", *overrides, "--devices", "2")
    assert code == 0
    assert "8 (per_device_train_batch_size) x 2 (devices) x 2 (gradient_accumulation_steps)" in out
    assert all(origin in out for origin in ("configs/good.yaml:1", "override", "default", "command line"))
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("arguments", "expected", "text"),
    [
        ("configs", 1, "2 configs: 1 error, 1 warning"),
        ("configs/good.yaml --strict", 1, "1 config: 0 errors, 1 warning"),
        ("configs/good.yaml configs/other.yaml --skip-others", 0, "1 config"),
        ("configs/other.yaml --skip-others", 0, "0 configs"),
        ("configs/good.yaml gone.yaml", 2, "gone.yaml does not exist"),
        ("configs/good.yaml --framework trll", 2, "Did you mean trl?"),
        ("configs/good.yaml --framework-version latest", 2, "not a version"),
    ],
)
def test_exit_codes(arguments, expected, text):
    code, out, err = run("check", *arguments.split(), "--devices", "1")
    assert code == expected
    assert text in out + err


def test_checking_imports_neither_torch_nor_the_framework():
    code = "import steadyrl, sys; steadyrl.check('configs'); print({'torch', 'trl', 'transformers'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_convert_writes_once_and_lists_what_it_left():
    code, out, _ = run("convert", "configs/good.yaml", "--output", "recipe.yaml")
    assert (code, "max_prompt_length = 5" in out) == (0, True)
    assert run("check", "recipe.yaml")[0] == 0
    assert run("convert", "configs/good.yaml", "--output", "recipe.yaml")[0] == 2
    assert run("convert", "configs/good.yaml", "--output", "configs/good.yaml", "--force")[0] == 2
    assert run("convert", "configs/good.yaml")[1] == Path("recipe.yaml").read_text()
