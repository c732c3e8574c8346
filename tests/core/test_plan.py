from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadyrl.core.errors import InputError
from steadyrl.core.plan import make_plan
from steadyrl.core.recipe import Recipe


def plan(tasks, **sections):
    return make_plan(Recipe.model_validate({"model": "m", "data": "d", "rewards": "r"} | sections), tasks)


@pytest.mark.parametrize(("tasks", "rollouts"), [(1, 4), (2, 8), (3, 12)])
def test_a_small_dataset_is_neither_padded_nor_skipped(tasks, rollouts):
    made = plan(tasks, batch={"prompts_per_step": 8, "group_size": 4})
    assert (made.prompts_per_step, made.rollouts_per_step, made.steps) == (tasks, rollouts, 1)
    assert [finding.rule for finding in made.findings] == ["small-dataset"]


@pytest.mark.parametrize(("run", "steps"), [({}, 4), ({"epochs": 3}, 10), ({"epochs": 0.01}, 1), ({"steps": 7}, 7)])
def test_steps_cover_the_epochs(run, steps):
    assert plan(10, batch={"prompts_per_step": 3}, run=run).steps == steps


@given(prompts=st.integers(1, 5), group=st.integers(2, 5), epochs=st.integers(1, 3), extra=st.integers(0, 20))
def test_updates_cover_each_rollout_once_an_epoch_whatever_the_sizes(prompts, group, epochs, extra):
    batch = {"prompts_per_step": prompts, "group_size": group, "epochs_per_step": epochs}
    made = plan(9, batch=batch | {"updates_per_step": epochs + extra})
    slices = made.update_slices(made.rollouts_per_step)
    assert len(slices) == made.updates_per_step == epochs + extra
    assert Counter(index for part in slices for index in part) == dict.fromkeys(
        range(prompts * group), made.epochs_per_step
    )
    assert (made.epochs_per_step != epochs) == bool(made.findings)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"batch": {"group_size": 1}}, "group_size is 1"),
        ({"batch": {"group_size": 1, "prompts_per_step": 1}, "algorithm": "reinforce++"}, "holds 1 rollout"),
        ({"batch": {"updates_per_step": 1, "epochs_per_step": 2}}, "Set updates_per_step to 2"),
        ({"batch": {"group_size": 10**9}}, "over the limit"),
        ({"batch": {"max_prompts_per_step": 50}}, "dynamic sampling, which is off"),
        ({"batch": {"max_prompts_per_step": 2}, "algorithm": "dapo"}, "below batch.prompts_per_step"),
        ({"sampling": {"temperature": 0}}, "temperature is 0"),
        ({"algorithm": {"preset": "dapo", "overlong_buffer_tokens": 999}}, "above sampling.max_new_tokens"),
    ],
)
def test_impossible_plans_are_refused(sections, message):
    with pytest.raises(InputError, match=message):
        plan(100, **sections)


@pytest.mark.parametrize(
    ("sections", "rule"),
    [
        ({"algorithm": {"clip_low": 0.8, "clip_high": 1.28}}, "absolute-clip-bounds"),
        ({"optimizer": {"warmup_steps": 99}}, "warmup-outlasts-run"),
        ({"algorithm": {"kl_coef": 0.1, "kl_estimator": "k1"}}, "kl-without-pull"),
        ({"algorithm": {"preset": "sapo", "clipping": "hard"}}, "preset-overridden"),
    ],
)
def test_surprising_plans_get_a_warning(sections, rule):
    assert [finding.rule for finding in plan(100, **sections).findings] == [rule]


def test_dapos_budget_and_buffer():
    made = plan(100, algorithm="dapo", sampling={"max_new_tokens": 20480})
    assert (made.max_prompts_per_step, made.overlong_buffer_tokens) == (32, 4096)
