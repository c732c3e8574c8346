from types import SimpleNamespace

import pytest
import torch

from steadyrl.core.errors import RunError
from steadyrl.core.plan import make_plan
from steadyrl.learning.learner import UpdateCounter
from steadyrl.learning.learner import learn as learn_from
from steadyrl.learning.optimizer import gradient_norm, learning_rate
from steadyrl.learning.samples import SampleBatch
from steadyrl.learning.updater import LocalUpdater
from tests.support import reference
from tests.support.samples import rollouts_of
from tests.support.tiny import make_policy, make_recipe, model_folder, random_groups, stock_model

TURNS = [turn for group in random_groups(5, sizes=(4, 4)) for turn in group]
ADVANTAGES = [1.2, -0.4, -0.9, 0.0, 0.7, -1.5, 0.3, 2.0]


def make_learner(notify=print, **sections):
    recipe = make_recipe(**sections)
    policy = make_policy(recipe)
    counter = UpdateCounter(recipe, make_plan(recipe, 1), torch.float64, notify)
    return SimpleNamespace(updater=LocalUpdater(policy, recipe, notify), counter=counter), policy, recipe


def learn(learner, advantages=ADVANTAGES):
    return learn_from(SampleBatch(rollouts_of(TURNS, advantages), TURNS[0]), learner.updater, learner.counter)


def flat(tensors):
    return torch.cat([tensor.detach().flatten().cpu().double() for tensor in tensors])


@pytest.mark.parametrize(
    ("batch", "slices"),
    [
        ({"updates_per_step": 1}, [(0, 8)]),
        ({"updates_per_step": 3}, [(0, 2), (2, 5), (5, 8)]),
        ({"updates_per_step": 3, "epochs_per_step": 2}, [(0, 8), (0, 4), (4, 8)]),
    ],
)
@pytest.mark.parametrize("micro_batch", [1, 3, "auto"])
def test_two_steps_equal_a_plain_training_loop(batch, slices, micro_batch):
    learner, policy, recipe = make_learner(
        batch=batch,
        algorithm={"kl_coef": 0.2, "clip_low": 0.1, "clip_high": 0.15, "averaging": "token"},
        optimizer={"lr": 3e-3, "eps": 1e-4, "max_grad_norm": 0.5},
        memory={"update_micro_batch": micro_batch, "experience_micro_batch": micro_batch},
    )
    stock = stock_model(model_folder())
    start = flat(stock.parameters())
    adam = torch.optim.AdamW(stock.parameters(), lr=3e-3, eps=1e-4, weight_decay=0)
    ref = [reference.logprobs(stock, turn).detach() for turn in TURNS]
    for _ in range(2):
        old, norms = [reference.logprobs(stock, turn).detach() for turn in TURNS], []
        for part in (slice(*ends) for ends in slices):
            adam.zero_grad()
            reference.loss(
                stock, TURNS[part], ADVANTAGES[part], recipe.algorithm, old=old[part], reference=ref[part]
            ).backward()
            norms.append(float(torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.5)))
            adam.step()
        learned = learn(learner)
        assert learned.grad_norm == pytest.approx(sum(norms) / len(norms), rel=1e-4)
        assert learned.updates == len(slices)
        assert (learned.clip_low_share + learned.clip_high_share > 0) == (len(slices) > 1)
        gaps = [(row - torch.tensor(turn.logprobs)).abs().max() for row, turn in zip(old, TURNS, strict=True)]
        assert learned.logprob_gap == pytest.approx(float(max(gaps)), abs=1e-4)
    assert reference.distance(flat(policy.network.model.parameters()) - start, flat(stock.parameters()) - start) < 1e-3


@pytest.mark.parametrize(("updates", "turns_without_gradients"), [(1, 0), (2, 4)])
def test_there_is_no_old_policy_pass_for_the_first_update(updates, turns_without_gradients):
    learner, policy, _ = make_learner(batch={"updates_per_step": updates}, memory={"experience_micro_batch": 1})
    modes = []
    policy.network.model.lm_head.register_forward_hook(lambda *_: modes.append(torch.is_grad_enabled()))
    learn(learner)
    assert modes.count(False) == turns_without_gradients


def test_a_step_without_signal_runs_no_backward_pass_and_one_without_scores_no_update():
    learner, policy, _ = make_learner()
    before = flat(policy.network.model.parameters())
    policy.network.model.lm_head.weight.register_hook(lambda _: pytest.fail("ran a backward pass"))
    idle, masked = learn(learner, [0.0] * 8), learn(learner, [None] * 8)
    assert (idle.updates, idle.grad_norm, masked.updates, learner.counter.counters.updates) == (1, 0, 0, 1)
    assert idle.logprob_gap > 0, "the gap is still measured, and these turns' log-probs are made up"
    assert torch.equal(flat(policy.network.model.parameters()), before)


def test_a_nonfinite_gradient_never_reaches_the_weights_and_several_stop_the_run():
    findings = []
    learner, policy, _ = make_learner(findings.append)
    poison = [1.0]
    policy.network.model.model.norm.weight.register_hook(lambda gradient: gradient * poison[0])

    def state():
        return flat([*policy.network.model.parameters(), *learner.updater.optimizer.state().values()])

    for _ in range(2):  # a finite update in between starts the count afresh
        poison[0] = 1.0
        assert learn(learner).updates == 1
        before, poison[0] = state(), torch.nan
        assert [learn(learner).nonfinite_updates for _ in range(2)] == [1, 1]
    with pytest.raises(RunError, match=r"3 updates in a row: .* the gradient of model.norm.weight"):
        learn(learner)
    assert torch.equal(state(), before)
    assert [finding.rule for finding in findings] == ["nonfinite-gradient"] * 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_the_gradient_that_adam_sees_is_clipped(dtype):
    learner, policy, _ = make_learner(model={"dtype": dtype}, optimizer={"max_grad_norm": 0.01})
    seen = []
    learner.updater.optimizer.adam.register_step_pre_hook(
        lambda *_: seen.append(reference.gradient(policy.network.model))
    )
    assert learn(learner).grad_norm > 0.1
    assert float(seen[0].norm()) == pytest.approx(0.01, rel=1e-4)


def test_small_updates_move_as_far_in_bfloat16_as_in_float32():
    moved = []
    for dtype in ("float32", "bfloat16"):
        learner, policy, _ = make_learner(model={"dtype": dtype}, optimizer={"lr": 1e-6})
        start, computed_in = flat(policy.network.model.parameters()), set()
        policy.network.model.lm_head.register_forward_hook(lambda _, __, out, seen=computed_in: seen.add(out.dtype))
        for _ in range(100):
            learn(learner)
        assert computed_in == {getattr(torch, dtype)}
        moved.append(float((flat(policy.network.model.parameters()) - start).norm()))
    assert moved[1] == pytest.approx(moved[0], rel=0.02)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ("cosine", [0.5, 1, 1, 0.6 + 0.4 * 0.5**0.5, 0.6, 0.6 - 0.4 * 0.5**0.5]),
    ],
)
def test_the_schedule_follows_updates(schedule, expected):
    optimizer = {"lr": 1.0, "warmup_steps": 1, "schedule": schedule, "final_lr_share": 0.2}
    recipe = make_recipe(optimizer=optimizer, batch={"updates_per_step": 2}, run={"steps": 3})
    assert [learning_rate(recipe.optimizer, make_plan(recipe, 1), done) for done in range(6)] == pytest.approx(expected)


def test_the_norm_of_a_large_gradient_keeps_its_digits():
    weight = torch.nn.Parameter(torch.empty(8000, 1000))
    weight.grad = torch.full_like(weight, 0.01)
    assert gradient_norm({"w": weight}) == pytest.approx(800**0.5, rel=1e-5)
