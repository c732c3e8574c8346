import re
from pathlib import Path

import pytest
from pydantic import ValidationError

from steadyrl.core.errors import InputError
from steadyrl.core.recipe import Recipe
from steadyrl.core.recipe_errors import recipe_keys
from steadyrl.core.recipe_file import load_recipe
from steadyrl.core.yaml_text import dump_yaml

CHECKOUT = Path(__file__).parents[2]
MINIMAL = "model: {name: org/model}\ndata: {train: tasks.jsonl}\nrewards: [rewards.py:score]\n"


def load(text=MINIMAL, *overrides, encoding="utf-8"):
    path = Path("project/recipe.yaml")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return load_recipe(path, overrides)


def test_paths_in_the_file_are_relative_to_it_and_others_to_the_shell(tmp_path):
    recipe = load(MINIMAL + "run: {output: runs/a}")
    assert recipe.model.name == "org/model"
    assert recipe.data.train == f"{tmp_path}/project/tasks.jsonl"
    assert recipe.rewards[0].function == f"{tmp_path}/project/rewards.py:score"
    assert recipe.run.output == f"{tmp_path}/project/runs/a"

    Path("project/beside.csv").touch()
    recipe = load(MINIMAL, "run.output=out", "data.train=here.csv", "data.eval=beside.csv")
    assert (recipe.run.output, recipe.data.train) == (f"{tmp_path}/out", f"{tmp_path}/here.csv")
    assert recipe.data.eval == f"{tmp_path}/project/beside.csv"


def test_overrides_change_only_what_they_name():
    recipe = load(
        MINIMAL + "batch: {prompts_per_step: 3}",
        "batch={group_size: 5}",
        "optimizer.lr=3e-5",
        "rewards.0.weight=2",
        "model.lora.rank=4",
        "algorithm=DAPO",
        "data.system_prompt=Note: be brief # please",
    )
    assert (recipe.batch.prompts_per_step, recipe.batch.group_size, recipe.optimizer.lr) == (3, 5, 3e-5)
    assert (recipe.rewards[0].weight, recipe.model.lora.rank, recipe.algorithm.preset) == (2, 4, "dapo")
    assert recipe.data.system_prompt == "Note: be brief # please"


@pytest.mark.parametrize(
    ("algorithm", "clip"),
    [
        ("{}", (0.2, 0.2)),
        ("{clip_low: 0.1}", (0.1, 0.1)),
        ("dapo", (0.2, 0.28)),
        ("{preset: dapo, clip_high: 1}", (0.2, 1)),
    ],
)
def test_clip_high_follows_clip_low_unless_a_preset_or_the_user_sets_it(algorithm, clip):
    loaded = load(f"{MINIMAL}algorithm: {algorithm}").algorithm
    assert (loaded.clip_low, loaded.clip_high) == clip


def test_dapo_is_the_whole_paper():
    dapo = load(MINIMAL + "algorithm: dapo").algorithm
    assert (dapo.averaging, dapo.dynamic_sampling, dapo.overlong_penalty, dapo.kl_coef) == ("token", True, 1, 0)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("batch:\n  group_sise: 4", "recipe.yaml:5: unknown key batch.group_sise. Did you mean batch.group_size?"),
        ("optimiser: {lr: 1}", "Did you mean optimizer?"),
        ("batch: {temperature: 1}", "Did you mean sampling.temperature?"),
        ("optimizer: {learning_rate: 1}", "Did you mean optimizer.lr?"),
        ("batch: {group_size: 0}", "batch.group_size is 0, but should be greater than or equal to 1"),
        ("batch: {group_size: true}", "batch.group_size is True, but should be a number"),
        ("batch: {group_size: 2.5}", "batch.group_size is 2.5"),
        ("batch: 8", "batch is 8, but should hold"),
        ("optimizer: {lr: .nan}", "optimizer.lr is nan"),
        ("algorithm: {clip_low: -0.2}", "algorithm.clip_low is -0.2"),
        ("algorithm: {preset: ppo}", "'ppo', but should be 'grpo', 'dapo'"),
        ("algorithm: {preset: sapo, dual_clip: 3}", "dual_clip acts only with clipping: hard"),
        ("memory: {update_micro_batch: 0}", "is 0, but should be auto or a whole number"),
        ("run: {steps: 1}\nrun: {steps: 2}", "recipe.yaml:5: run is already set on line 4"),
        ("run:\n\tsteps: 1", "Indent with spaces"),
        ("run: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("run: !!bool maybe", "not valid YAML"),
        ("run: &a {steps: *a}", "nests more than 32 levels"),
        ("run: " + "[" * 5000 + "]" * 5000, "nests more than 32 levels"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "expands to more"),
        ("#" * 1_000_001, "over the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_recipe_gets_one_message_with_its_place_and_value(extra, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        load(MINIMAL + extra)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("", [], "is not a recipe"),
        ("model: a/b\ndata: a.csv", [], "rewards is missing"),
        (MINIMAL, ["steps"], "not an override"),
        (MINIMAL, ["run.stesp=3"], "override: unknown key run.stesp. Did you mean run.steps"),
        (MINIMAL, ["rewards.3.weight=1"], "list position, 0 to 0"),
    ],
)
def test_missing_sections_and_bad_overrides(text, overrides, message):
    with pytest.raises(InputError, match=message):
        load(text, *overrides)


def test_a_secret_is_refused_without_being_shown():
    with pytest.raises(InputError, match="looks like a secret") as caught:
        load(MINIMAL, "rewards.0.args.openai_api_key=sk-12345")
    assert "sk-12345" not in str(caught.value)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_recipe_reads_the_same_however_it_was_saved(encoding, newline):
    text = MINIMAL + "\nrun:\n  project: café\n"
    assert load(text.replace("\n", newline), encoding=encoding) == load(text)


def test_a_recipe_is_frozen_and_survives_being_written_out():
    recipe = load(MINIMAL + "algorithm: gspo\nrun: {seed: 010, project: '1e3'}", "rewards=[a.py:f, b.py:f]")
    assert (recipe.run.seed, [reward.name for reward in recipe.rewards]) == (10, ["f", "f_2"])
    assert load(dump_yaml(recipe.model_dump(mode="json"))) == recipe
    with pytest.raises(ValidationError):
        recipe.batch.group_size = 2


def test_every_key_is_documented():
    manual = (CHECKOUT / "docs/recipe.md").read_text()
    keys = [key.replace("rewards.", "rewards.N.") for key in recipe_keys() if key not in Recipe.model_fields]
    assert [key for key in keys if f"`{key}`" not in manual] == []


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_recipes(path):
    assert load_recipe(path).reward_weights
