"""Each warning, by framework and version."""

import json
from pathlib import Path

import pytest

import steadyrl

ACTOR = "actor_rollout_ref.actor."
BASES = {
    "trl": "num_generations: 4\nper_device_train_batch_size: 4\nnum_iterations: 2",
    "verl": """
        algorithm: {adv_estimator: grpo}
        actor_rollout_ref: {actor: {use_dynamic_bsz: true}, rollout: {n: 4}}
    """,
    "easyr1": "worker: {rollout: {n: 4}}",
    "nemo-rl": """
        grpo: {num_prompts_per_step: 8, num_generations_per_prompt: 4}
        cluster: {gpus_per_node: 1, num_nodes: 1}
        policy: {train_global_batch_size: 16, train_micro_batch_size: 1, dtensor_cfg: {enabled: true}}
    """,
    "steadyrl": "{model: m, data: tasks.jsonl, rewards: [math], batch: {updates_per_step: 2}}",
}


def check(name, *overrides, **options):
    framework, _, version = name.partition(" ")
    Path("config.yaml").write_text(BASES[framework])
    devices = {"devices": 1} if framework == "trl" else {}
    return steadyrl.check("config.yaml", overrides, framework_version=version or None, **(devices | options))


@pytest.mark.parametrize("framework", BASES)
def test_a_sound_config_has_no_findings(framework):
    checked = check(framework)
    assert (checked.framework, checked.findings, checked.plan["steps_per_epoch"]) == (framework, (), None)


@pytest.mark.parametrize(
    ("name", "overrides", "rule", "fix"),
    [
        ("trl", "loss_type=bnpo", "micro-batch-dependent", "dapo"),
        ("trl 0.18.0", "", "micro-batch-dependent", "dr_grpo"),
        ("verl 0.7.0", "", "micro-batch-dependent", "disable"),
        ("easyr1", "worker.actor.loss_avg_mode=seq", "micro-batch-dependent", "token"),
        ("easyr1 0.3.1", "", "micro-batch-dependent", "0.3.2"),
        ("trl", "num_generation=2", "misspelt-key", "num_generations"),
        ("trl", "clip_high=0.28", "renamed-key", "epsilon_high"),
        ("trl", "max_prompt_length=9", "ignored-key", "Remove"),
        ("trl 0.22.0", "entropy_coef=0.1", "ignored-key", "Upgrade"),
        ("trl", "loss_type=sapo epsilon=0.1", "ignored-key", "Remove"),
        ("verl", f"{ACTOR}clip_ratio=0.1", "ignored-key", "clip_ratio_low"),
        ("verl", f"{ACTOR}kl_loss_coef=0.1", "ignored-key", "use_kl_loss"),
        ("verl", f"+{ACTOR}clip_ratio_hihg=0.3", "misspelt-key", "clip_ratio_high"),
        ("easyr1", "worker.rollout.ppo_epochs=2", "misspelt-key", "worker.actor.ppo_epochs"),
        ("easyr1", "worker.actor.clip_ratio=0.1", "renamed-key", "clip_ratio_low"),
        ("nemo-rl", "loss_fn.ratio_eps=0.1", "renamed-key", "ratio_clip_min"),
        ("nemo-rl", "loss_fn.ratio_eps_max=0.3", "renamed-key", "ratio_clip_max"),
        ("nemo-rl", "loss_fn.ratio_clip_maxx=0.3", "misspelt-key", "ratio_clip_max"),
        ("trl", "epsilon=0.28 epsilon_high=0.2", "clip-bounds-swapped", "epsilon to 0.2 and epsilon_high to 0.28"),
        ("nemo-rl", "loss_fn.ratio_clip_min=0.8 loss_fn.ratio_clip_max=1.28", "absolute-clip-bounds", "min to 0.2 and"),
        ("easyr1", "worker.actor.clip_ratio_high=1.28", "absolute-clip-bounds", "clip_ratio_high to 0.28"),
        ("steadyrl", "algorithm.clip_low=0.8 algorithm.clip_high=1.2", "absolute-clip-bounds", "clip_low to 0.2"),
        ("trl", "loss_type=cispo epsilon_high=0.28", "cispo-cap-below-one", "1.28"),
        ("trl", "num_iterations=1 epsilon_high=0.28", "idle-clipping", "2 or more"),
        ("verl", f"data.train_batch_size=256 {ACTOR}clip_ratio_high=0.28", "idle-clipping", "2 or more"),
        ("trl", "steps_per_generation=3 gradient_accumulation_steps=4", "fractional-updates", "to 3"),
        ("trl", "per_device_train_batch_size=1 generation_batch_size=4", "surprising-updates", "to 4"),
        ("verl", f"{ACTOR}ppo_mini_batch_size=300", "surprising-updates", "256 or 512"),
        ("verl", "actor_rollout_ref.rollout.n=1", "group-of-one", "2 or more"),
        ("nemo-rl", "grpo.num_generations_per_prompt=1 policy.train_global_batch_size=4", "group-of-one", "2 or more"),
    ],
)
def test_a_warning_comes_alone_with_its_fix(name, overrides, rule, fix):
    (finding,) = check(name, *overrides.split()).findings
    assert (finding.severity, finding.rule) == ("warning", rule)
    assert fix in finding.fix


@pytest.mark.parametrize(
    ("name", "overrides", "rule"),
    [
        ("steadyrl", "batch.group_size=1", "group-too-small"),
        ("steadyrl", "rewards=[]", "missing-key"),
        ("steadyrl", "batch.epochs_per_step=3", "conflict"),
        ("steadyrl", "batch.groups=3", "unknown-key"),
        ("trl", "per_device_train_batch_size=many", "invalid-value"),
        ("trl", "gradient_accumulation_steps=0", "invalid-value"),
        ("trl", "num_train_epochs=0", "zero-steps"),
        ("trl 0.16.0", "per_device_train_batch_size=2 gradient_accumulation_steps=2", "indivisible"),
        ("verl", f"{ACTOR}use_dynamic_bsz=false", "missing-key"),
        ("verl 0.7.0", f"trainer.use_legacy_worker_impl=disable {ACTOR}ppo_mini_batch_size=300", "indivisible"),
        ("easyr1", "trainer.n_gpus_per_node=1", "indivisible"),
        ("nemo-rl 0.6.0", "", "missing-key"),
        ("nemo-rl", "policy.megatron_cfg.enabled=true", "conflict"),
    ],
)
def test_errors(name, overrides, rule):
    checked = check(name, *overrides.split())
    assert (checked.ok, checked.findings[0].rule) == (False, rule)


def test_the_version_picks_the_key_that_is_read_and_says_where_it_came_from():
    clips = ["loss_fn.ratio_eps_min=0.1", "loss_fn.ratio_eps_max=0.3"]
    assert [check(name, *clips).plan["clip_high"] for name in ("nemo-rl 0.2.0", "nemo-rl")] == [0.3, 0.2]
    sources = [check(name).explanations[0].version_source for name in ("trl 1.0", "trl", "verl")]
    assert sources == ["given", "installed", "newest known"]


def test_without_a_device_count_trls_sizes_are_unknown_and_only_certain_errors_are_errors():
    checked = check("trl", "num_generations=14", devices=None)
    assert (checked.ok, checked.plan["rollouts_per_step"], checked.plan["updates_per_step"]) == (True, None, 2)
    assert "It runs on 7, 14 devices" in checked.findings[0].message
    assert check("trl", "per_device_train_batch_size=16", devices=None, rows=3).findings[0].rule == "zero-steps"


@pytest.mark.parametrize(
    ("name", "overrides", "steps", "rules"),
    [
        ("trl", "dataset_name=tasks.jsonl per_device_train_batch_size=12", 3, ["rows-dropped", "duplicate-prompts"]),
        ("steadyrl", "", 2, ["duplicate-prompts"]),
        ("verl", "data.train_files=[tasks.jsonl,tasks.jsonl]", 0, ["zero-steps", "duplicate-prompts"]),
    ],
)
def test_data_at_hand_is_counted(name, overrides, steps, rules):
    Path("tasks.jsonl").write_text("".join(json.dumps({"prompt": f"q{row % 5}"}) + "\n" for row in range(10)))
    checked = check(name, *overrides.split())
    assert (checked.plan["steps_per_epoch"], [finding.rule for finding in checked.findings]) == (steps, rules)


def test_our_own_figures_are_those_of_a_real_run(project):
    overrides = ["batch.prompts_per_step=9", "batch.updates_per_step=3", "algorithm.preset=gspo", "run.steps=1"]
    plan, ran = steadyrl.check(project, overrides).plan, steadyrl.train(project, overrides, quiet=True).metrics
    assert [plan[f"{unit}_per_step"] for unit in ("prompts", "rollouts", "updates")] == [5, 20, 3]
    assert [ran[unit] for unit in ("prompts", "rollouts", "updates")] == [5, 20, 3]
    assert plan["clip_high"] == 4e-4
