"""What counts as the same key, what `--param` picks, and each change's effect."""

import re

import pytest

import steadyrl
from steadyrl.audit.history.changes import masked_line
from tests.support.repos import Repo, easyr1_config


def last_edit(before, after, name="c.yaml", start="2026-01-01T12:00:00+00:00", **options):
    repo = Repo(start=start)
    since = repo.commit({name: before})
    repo.commit({name: after})
    return steadyrl.history(repo.folder, name, since=since, **options).changes


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("a: {use_kl: true, z: 1}", "a: {z: 1}\nb: {use_kl: true}", {("key_moved", "b.use_kl", "a.use_kl")}),
        ("a: {lr: 1, z: 1}", "a: {z: 1}\nb: {lr: 2}", {("changed", "b.lr", "a.lr")}),
        ("total_episodes: 15", "total_epochs: 15", {("key_renamed", "total_epochs", "total_episodes")}),
        ("learning_rate: 0.003", "optim: {lr: 3e-3}", {("key_renamed", "optim.lr", "learning_rate")}),
        ("eps: 0.2", "eps_min: 0.2\neps_max: 0.2", {("key_renamed", f"eps_{end}", "eps") for end in ("min", "max")}),
        (
            "eps_min: 0.2\neps_max: 0.2",
            "clip_max: 0.2\nclip_min: 0.2",
            {("key_renamed", f"clip_{end}", f"eps_{end}") for end in ("min", "max")},
        ),
        ("shuffle: true", "offload: true", {("removed", "shuffle", None), ("added", "offload", None)}),
        ("a: {enabled: true}", "b: {enabled: false}", {("removed", "a.enabled", None), ("added", "b.enabled", None)}),
        ("actor: {lr: 0.1}", "critic: {lr: 0.1}", {("removed", "actor.lr", None), ("added", "critic.lr", None)}),
        ("epsilon: 0.28", "epsilon_high: 0.28", {("removed", "epsilon", None), ("added", "epsilon_high", None)}),
        ("a: {}", "a: {b: 1}", {("added", "a.b", None)}),
        ("a: 1", "a: null", {("changed", "a", None)}),
        ("a: ${oc.env:X}/1", "\n\na: ${oc.env:X}/2", {("changed", "a", None)}),
    ],
)
def test_keys(before, after, expected):
    assert {(one.kind, one.param, one.previous_param) for one in last_edit(before, after)} == expected


def test_dataclass_defaults():
    def module(beta, top_k, lr):
        return (
            f'LR = {lr}\n@dataclass\nclass GRPOConfig(Base):\n    """beta: {beta}"""\n    name: str\n'
            f"    beta: float = field(\n        default={beta},\n        metadata={{'help': '{beta}'}},\n    )\n"
            f"    top_k: int | None = {top_k}\n    learning_rate: float = LR\n"
            f"    sizes: list = field(default_factory=lambda: [{top_k}])\n    folder: str = make({top_k})\n"
        )

    changes = last_edit(module(0.04, 50, "1e-6"), module(0.0, None, "2 * 1e-6"), "config.py")
    assert {(one.param.removeprefix("GRPOConfig."), str(one.after), one.line_number) for one in changes} == {
        *(("beta", "0.0", 7), ("top_k", "None", 10), ("learning_rate", "2e-06", 1)),
        *(("sizes", "[None]", 12), ("folder", "make(None)", 13)),
    }


def test_a_script_is_read_through_its_variables(repo):
    def script(lr, backend, data, lead=""):
        launch = f"python3 -m verl.trainer.main_ppo \\\n actor_rollout_ref.actor.optim.lr=$LR a=$D/{data} $@\n"
        return {"run.sh": f"{lead}export BACKEND={backend}\nLR={lr}\nname=$(date)\n{launch}"}

    since = repo.commit(script("1e-6", "a", "one"))
    repo.commit(script("0.000001", "a", "one", lead="# moved down\n"))
    repo.commit(script("2e-6", "b", "two"))
    changes = steadyrl.history(repo.folder, "run.sh", since=since).changes
    assert [(one.after, one.line_number) for one in changes] == [(2e-6, 2), ("${D}/two", 5)]
    assert [one.after for one in steadyrl.history(repo.folder, "run.sh", "BACKEND").changes] == ["b", "a"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.sh", "K=@\npython t.py size=$((NODES * K))"),
        ("a.sh", "python t.py size=$(($(nproc) * @))"),
        ("a.sh", "LR=$(python -c 'print(@)')\npython t.py lr=$LR"),
        ("a.sh", 'if [ "$(hostname)" = a ]; then LR=@; else LR=9; fi\npython t.py lr=$LR'),
        ("a.sh", "python t.py data=$HOME/@.parquet"),
        ("a.py", "from trl import GRPOConfig as G\nG(learning_rate=float(os.environ['X']) * @)"),
    ],
)
def test_what_only_a_run_could_tell_is_compared_as_written(name, text):
    change = last_edit(text.replace("@", "16"), text.replace("@", "32"), name)[-1]
    assert "16" in change.before and "32" in change.after and change.line_number


@pytest.mark.parametrize(
    "line",
    [
        *(
            'hub_token: Optional[str] = "S3CRET"',
            "authorization: Bearer S3CRET",
            "run --password S3CRET",
            "wandb login S3CRET",
        ),
        *(
            "https://S3CRET@github.com/a/b",
            '["HF_TOKEN=S3CRET"]',
            "# export WANDB_API_KEY=S3CRET",
            "x: hf_" + "S3CRET" * 6,
        ),
    ],
)
def test_a_diff_shows_no_secret(line):
    assert "S3CRET" not in masked_line(line)


def test_secrets_are_hidden_by_any_route():
    changes = last_edit("api_key: S3CRET\nb: 1", "api: S3CRET\npassword: 7357\nh: ${password}\nb: [HF_TOKEN=S3CRET]")
    assert len(changes) == 4 and not re.search("S3CRET|7357", repr([(one.before, one.after) for one in changes]))


def test_secrets_are_hidden():
    changes = last_edit("hub_token: hf_old\neos_token: a\nu: x", "hub_token: hf_new\neos_token: b\nu: https://me:pw@h/")
    assert {one.param: one.after for one in changes} == {"hub_token": "***", "eos_token": "b", "u": "https://***@h/"}


class TestParam:
    @pytest.fixture
    def params(self, repo):
        repo.commit({"c.yaml": "a: {temp: 1, clip_eps: 0.1}\nb: {temp: 1}\nl: [{x: 1}]"})
        repo.commit({"c.yaml": "a: {temp: 1, clip_eps: 0.2}\nb: {temp: 2}\nl: [{x: 1}]"})
        repo.commit({"c.yaml": "a: {temp: 1, clip_ratio: 0.2}\nb: {temp: 2}\nl: [{x: 1}]"})
        repo.commit({"c.yaml": "a: {temp: 1, clip_ratio: 0.3}\nb: {temp: 2}\nl: [{x: 1}]"})
        return lambda param: [(one.param, one.after) for one in steadyrl.history(repo.folder, "c.yaml", param).changes]

    @pytest.mark.parametrize("param", ["a.clip_ratio", "clip_ratio", "clip_eps", "a.clip_eps", "clip_*", "*ratio"])
    def test_any_name_gives_the_whole_story(self, params, param):
        assert params(param) == [("a.clip_ratio", 0.3), ("a.clip_ratio", 0.2), ("a.clip_eps", 0.2), ("a.clip_eps", 0.1)]

    def test_an_earlier_key_of_the_same_name_is_mentioned(self, repo):
        for text in ("a: {kl: 1}", "z: 1", "z: 1\nb: {kl: 2}"):
            repo.commit({"c.yaml": text})
        assert "also the name of a.kl" in steadyrl.history(repo.folder, "c.yaml", "kl").findings[0].message

    def test_globs_and_sections(self, params):
        assert params("*.temp") == [("b.temp", 2), ("a.temp", 1), ("b.temp", 1)]
        assert params("b") == [("b.temp", 2), ("b.temp", 1)]

    @pytest.mark.parametrize(
        ("param", "message"),
        [
            ("temp", r"a\.temp\n  b\.temp"),
            ("clip_raito", r"Did you mean a\.clip_ratio"),
            ("l.0.x", "Ask for l"),
            ("z*", "no set"),
        ],
    )
    def test_refusals(self, params, param, message):
        with pytest.raises(steadyrl.InputError, match=message):
            params(param)


VERL = "actor_rollout_ref: {{actor: {{{}}}, rollout: {{n: 4}}}}"
NEMO = "grpo: {{num_prompts_per_step: 4}}\npolicy: {{train_global_batch_size: 8, {}}}"
TRL = "num_generations: 4\nper_device_train_batch_size: {}\ngradient_accumulation_steps: {}\nloss_type: {}"
MICRO = "ppo_micro_batch_size_per_gpu: "


@pytest.mark.parametrize(
    ("day", "before", "after", "effect"),
    [
        ("2025-08-08", easyr1_config(4), easyr1_config(1), "resources"),
        ("2025-07-01", easyr1_config(4), easyr1_config(1), "learning"),
        ("2025-08-08", easyr1_config(4, averaging="seq"), easyr1_config(1, averaging="seq"), "learning"),
        ("2025-03-01", easyr1_config(experience=16), easyr1_config(experience=2), "resources"),
        ("2025-08-08", easyr1_config(), easyr1_config(lr="2e-6"), "learning"),
        ("2025-08-08", easyr1_config(), easyr1_config() + "    temperature: 1.0\n", "none"),
        ("2025-08-08", easyr1_config(), easyr1_config() + "    temperature: 0.5\n", "learning"),
        ("2025-08-08", VERL.format(MICRO + "4"), VERL.format(MICRO + "1"), "learning"),
        ("2026-09-01", VERL.format(MICRO + "4"), VERL.format(MICRO + "1"), "resources"),
        ("2025-08-08", *(VERL.format(f"use_dynamic_bsz: true, {MICRO}{n}") for n in (4, 1)), "resources"),
        ("2025-08-08", VERL.format("clip_ratio: 0.2"), VERL.format("clip_ratio: 0.3"), "none"),
        ("2025-03-01", VERL.format("clip_ratio: 0.2"), VERL.format("clip_ratio: 0.3"), "learning"),
        ("2025-08-08", VERL.format("kl_loss_coef: 0.1"), VERL.format("kl_loss_coef: 0.2"), "none"),
        ("2025-08-08", *(VERL.format(f"use_kl_loss: true, kl_loss_coef: {n}") for n in (0.1, 0.2)), "learning"),
        ("2025-04-01", *(NEMO.format(f"train_micro_batch_size: {n}") for n in (4, 1)), "learning"),
        ("2025-06-01", *(NEMO.format(f"train_micro_batch_size: {n}") for n in (4, 1)), "resources"),
        (
            "2025-08-08",
            *(NEMO.format(f"megatron_cfg: {{enabled: false, optimizer: {{lr: {n}}}}}") for n in (1, 2)),
            "none",
        ),
        ("2026-01-01", TRL.format(8, 1, "dapo"), TRL.format(2, 4, "dapo"), "resources"),
        ("2026-01-01", TRL.format(8, 1, "bnpo"), TRL.format(2, 4, "bnpo"), "learning"),
        ("2026-01-01", TRL.format(8, 1, "dapo"), TRL.format(4, 1, "dapo"), "learning"),
        ("2026-01-01", *(f"rewards: [a]\nmemory: {{update_micro_batch: {n}}}" for n in (4, 1)), "resources"),
        ("2026-01-01", "x: {learning_rate: 1}", "x: {learning_rate: 2}", "learning"),
        ("2026-01-01", "micro_batch_size: 1", "micro_batch_size: 2", "unknown"),
        ("2026-01-01", *(f"num_generations: 2\n{key}: 0.1" for key in ("learning_rate", "lerning_rate")), "learning"),
        ("2026-01-01", *(f"num_generations: 2\n{key}: 0.1" for key in ("lerning_rate", "learning_rate")), "learning"),
        ("2026-01-01", "project: {needs: [a]}", "project: {needs: [b]}", "unknown"),
        ("2026-01-01", "our_knob: 1", "our_knob: 2", "unknown"),
    ],
)
def test_effects(day, before, after, effect):
    assert {one.effect for one in last_edit(before, after, start=f"{day}T12:00:00+00:00")} == {effect}


def test_a_pinned_version_outweighs_the_date():
    (change,) = last_edit(easyr1_config(4), easyr1_config(1), framework_version="0.3.1")
    assert change.effect == "learning" and "EasyR1 0.3.1" in change.reason
