"""Raw gradients, before clipping and Adam, against a one-batch float64 reference."""

import functools
from dataclasses import astuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from steadyrl.core.algorithm import PRESETS
from steadyrl.core.errors import RunError
from steadyrl.learning.micro_batches import MicroBatchRunner
from steadyrl.learning.samples import make_update
from tests.support import reference
from tests.support.samples import rollouts_of
from tests.support.tiny import make_policy, make_recipe, model_folder, random_groups, stock_model

ADVANTAGES = [1.2, -0.4, -0.9, 0.0, 0.7, -1.5, 0.3, 2.0]
MAX_NEW_TOKENS = 12
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "averaging": st.sampled_from(["sequence", "token", "constant", "sum"]),
        "ratio": st.sampled_from(["token", "sequence"]),
        "clipping": st.sampled_from(["hard", "weight", "soft", "none"]),
        "clip_low": st.just(0.1),
        "clip_high": st.just(0.35),
        "dual_clip": st.just(1.5),
        "kl_coef": st.just(0.3),
        "kl_estimator": st.sampled_from(["k1", "k2", "k3", "abs"]),
        "kl_times_ratio": st.booleans(),
        "entropy_coef": st.just(0.05),
        "importance_sampling": st.sampled_from(["token-truncate", "token-mask", "sequence-truncate", "sequence-mask"]),
    },
)


@functools.cache
def models(shared=True):
    return make_policy(make_recipe(memory={"share_prefix": shared})), stock_model(model_folder())


def batch_of(turns, advantages, recipe):
    return make_update(rollouts_of(turns, advantages), recipe.algorithm, MAX_NEW_TOKENS)


def run(policy, recipe, turns, advantages=ADVANTAGES, old=None, ref=None, notify=print):
    def keyed(rows):
        return rows and {(index, 0): row.to(policy.network.device) for index, row in enumerate(rows)}

    rows = batch_of(turns, advantages, recipe).samples
    backward = MicroBatchRunner(policy, recipe, notify).backward(
        rows, keyed(old), keyed(ref if recipe.algorithm.kl_coef else None)
    )
    return backward.sums, reference.gradient(policy.network.model)


@pytest.mark.parametrize(
    "preset", [name if name in ("grpo", "dapo") else pytest.param(name, marks=pytest.mark.slow) for name in PRESETS]
)
@settings(max_examples=20)
@given(options=OPTIONS, seed=st.integers(0, 99), size=st.integers(1, 7), shared=st.booleans(), on_policy=st.booleans())
def test_every_preset_and_option_gives_the_reference_gradient_under_any_split(
    preset, options, seed, size, shared, on_policy
):
    policy, stock = models(shared)
    if "dual_clip" in options:
        options |= {"clipping": "hard"}
    sections = {"algorithm": {"preset": preset, **options}, "sampling": {"temperature": 0.8}}
    split, whole = (make_recipe(**sections, memory={"update_micro_batch": rows}) for rows in (size, 8))
    turns = [turn for group in random_groups(seed) for turn in group]
    noise = torch.Generator().manual_seed(seed)
    exact = [reference.logprobs(stock, turn, 0.8).detach() for turn in turns]
    old, ref = ([row + 0.5 * torch.randn(row.shape, generator=noise) for row in exact] for _ in range(2))
    old = None if on_policy else old

    stock.zero_grad()
    expected = reference.loss(
        stock,
        turns,
        ADVANTAGES,
        split.algorithm,
        old=old,
        reference=ref,
        temperature=0.8,
        max_new_tokens=MAX_NEW_TOKENS,
    )
    expected.backward()
    sums, gradient = run(policy, split, turns, old=old, ref=ref)
    whole_sums, whole_gradient = run(policy, whole, turns, old=old, ref=ref)

    assert sums.loss == pytest.approx(expected.item(), abs=1e-5)
    assert (gradient - reference.gradient(stock)).norm() <= 1e-5 * gradient.norm() + 1e-7
    assert (gradient - whole_gradient).norm() <= 1e-6 * gradient.norm()
    assert astuple(sums) == pytest.approx(astuple(whole_sums), abs=1e-6)


@pytest.mark.parametrize(
    ("averaging", "expected"),
    [("token", [1 / 4, 1 / 4]), ("sequence", [1 / 2, 1 / 6]), ("constant", [1 / 24, 1 / 24]), ("sum", [1 / 2, 1 / 2])],
)
def test_token_weights_for_lengths_one_and_three(averaging, expected):
    one, masked, three = random_groups(0)[0]
    batch = batch_of([one, masked, three], [1.0, None, -1.0], make_recipe(algorithm={"averaging": averaging}))
    assert [row.token_weight for row in batch.samples] == pytest.approx(expected)
    assert batch.tokens == 4


def test_a_row_without_signal_is_not_run_but_still_counts():
    turns = random_groups(0)[0]
    batch = batch_of(turns, [1.0, 0.0, -1.0], make_recipe(algorithm={"averaging": "token"}))
    assert [(row.key[0], row.token_weight) for row in batch.samples] == [(0, 1 / 13), (2, 1 / 13)]
    assert len(batch_of(turns, [1.0, 0.0, -1.0], make_recipe(algorithm={"kl_coef": 0.1})).samples) == 3


def test_poisoned_padding_changes_nothing():
    policy, turns = make_policy(make_recipe(memory={"share_prefix": False})), random_groups(0)[0]
    expected = run(policy, make_recipe(), turns, ADVANTAGES[:3])

    def poison(_, inputs, output):
        ends = torch.tensor([len(turn.prompt.ids) + len(turn.sampled_ids) - 1 for turn in turns])
        padding = torch.arange(output.shape[1]) >= ends[:, None]
        assert padding.any()
        return output.masked_fill(padding[..., None].to(output.device), torch.nan)

    policy.network.model.model.norm.register_forward_hook(poison)
    sums, gradient = run(policy, make_recipe(), turns, ADVANTAGES[:3])
    assert sums == expected[0]
    torch.testing.assert_close(gradient, expected[1])


def test_running_out_of_memory_halves_the_micro_batch_and_gives_the_same_gradient():
    policy, recipe, findings = make_policy(make_recipe()), make_recipe(memory={"update_micro_batch": 4}), []
    turns = [turn for group in random_groups(4) for turn in group]
    expected = run(policy, recipe, turns)
    passes = []

    def fail_in_the_second_backward_pass(_):
        passes.append(None)
        if len(passes) == 2:
            raise torch.OutOfMemoryError("out of memory")

    policy.network.model.lm_head.weight.register_hook(fail_in_the_second_backward_pass)
    sums, gradient = run(policy, recipe, turns, notify=findings.append)
    assert "update_micro_batch at 4. Going on with 2" in findings[0].message
    assert sums.loss == pytest.approx(expected[0].loss)
    assert reference.distance(gradient, expected[1]) < 1e-6


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [(MemoryError(), RunError, "gradient_checkpointing"), (RuntimeError("a real fault"), RuntimeError, "a real fault")],
)
def test_only_memory_errors_are_retried_and_not_for_ever(error, raised, message):
    def fail(*_):
        raise error

    policy = make_policy(make_recipe())
    policy.network.model.lm_head.register_forward_hook(fail)
    with pytest.raises(raised, match=message):
        run(policy, make_recipe(), random_groups(0)[0], ADVANTAGES[:3])
