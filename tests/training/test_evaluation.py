import itertools
import statistics
from dataclasses import replace
from pathlib import Path

import pytest

import steadyrl
from steadyrl.training.evaluation import pass_at_k
from tests.support.runs import metrics, read_lines
from tests.support.tiny import DEVICE, ROWS, model_folder, train, varied

HELD_OUT = [{"prompt": "held out", "answer": ""}, {"prompt": "unseen", "answer": ""}, {"prompt": "new", "answer": ""}]


def evaluate(rewards, **options):
    model, data = {"name": model_folder(), "device": DEVICE, "dtype": "float32"}, {"train": ROWS, "eval": HELD_OUT}
    recipe = {"model": model, "data": data, "rewards": rewards, "sampling": {"max_new_tokens": 8}}
    return steadyrl.evaluate(recipe, quiet=True, **options)


@pytest.mark.parametrize(("samples", "passed", "k"), [(4, 1, 2), (5, 2, 3), (4, 0, 4), (4, 4, 1), (6, 3, 4)])
def test_pass_at_k_equals_counting(samples, passed, k):
    draws = list(itertools.combinations([True] * passed + [False] * (samples - passed), k))
    assert pass_at_k(samples, passed, k) == pytest.approx(sum(map(any, draws)) / len(draws))


def test_mean_standard_error_and_pass_at_k():
    result = evaluate(
        [lambda completions: [1, 0, 0, 0, 0.5, 0.5, 0.5, 0.5, 1, 1, None, 0]], eval={"samples_per_task": 4}
    )
    means = [0.25, 0.5, 2 / 3]
    assert (result.tasks, result.unscored, result.reward) == (3, 1, pytest.approx(statistics.mean(means)))
    assert result.standard_error == pytest.approx(statistics.stdev(means) / 3**0.5)
    assert result.pass_at == pytest.approx({1: (0.25 + 2 / 3) / 3, 2: (0.5 + 1) / 3, 4: 0.5})


def test_a_reward_gets_no_more_at_once_than_in_a_step():
    sizes = []
    evaluate(
        [lambda prompts: sizes.append(len(prompts)) or [0] * len(prompts)],
        batch={"prompts_per_step": 1, "group_size": 2},
    )
    assert sizes == [2, 1]


def test_evaluation_has_its_own_sampling_settings():
    def length(completion_ids):
        return [len(ids) for ids in completion_ids]

    short = evaluate([length], eval={"max_new_tokens": 1, "max_tasks": 2})
    assert (short.tasks, short.reward) == (2, 1)
    assert evaluate([varied], run={"seed": 1}) == evaluate([varied], run={"seed": 2}), "greedy by default"
    assert evaluate([varied], eval={"temperature": 1}) != evaluate([varied])


@pytest.mark.parametrize("model", [{}, {"lora": {"rank": 2}}])
def test_evaluating_while_training_changes_nothing_and_agrees_with_saved_weights(model):
    sections = {"model": model, "optimizer": {"lr": 1e-2}}
    result = train(data={"eval": HELD_OUT}, eval={"every": 2, "samples_per_task": 3}, **sections)
    train("plain", **sections)
    assert [line["reward"] for line in metrics("run")] == [line["reward"] for line in metrics("plain")]
    assert [line["step"] for line in read_lines("run/evaluations.jsonl")] == [0, 2, 3]
    before, _, after = (replace(one, step=None) for one in result.evaluations)
    assert before != after
    for weights, expected in ((None, before), ("run", after), ("run/checkpoints/step-000003", after)):
        assert evaluate([varied], eval={"samples_per_task": 3}, model=model, weights=weights) == expected


def test_the_best_checkpoint_and_the_last_few_are_kept():
    def peaks_at_three(completions, trainer_state):
        return [-abs(trainer_state.global_step - 3)] * len(completions)

    run = {"steps": 9, "save_every": 2, "keep_last": 2}
    train(data={"eval": HELD_OUT}, rewards=[peaks_at_three], eval={"every": 1}, run=run)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == [
        "step-000003",
        "step-000008",
        "step-000009",
    ]
    assert Path("run/best").readlink() == Path("checkpoints/step-000003")
