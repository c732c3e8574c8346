import pytest

import steadyrl
from tests.support.runs import largest_difference, metrics, read_lines
from tests.support.tiny import Recorder, model_folder, train

PATTERNS = {"mixed": [1, 0, 0, 0], "right": [1] * 4, "wrong": [0] * 4, "half": [0.5] * 4}


def by_pattern(prompts):
    return [PATTERNS[prompt][index % 4] for index, prompt in enumerate(prompts)]


def dapo(*prompts, rewards=(by_pattern,), algorithm=(), **sections):
    recorder, data = Recorder(), {"train": [{"prompt": prompt} for prompt in prompts], "shuffle": False}
    train(data=data, rewards=rewards, algorithm={"preset": "dapo", **dict(algorithm)}, callbacks=[recorder], **sections)
    return recorder


def test_whole_groups_are_kept_by_equality_and_only_the_shortfall_is_sampled():
    recorder = dapo("half", "mixed", "right", "wrong", "mixed", "mixed", run={"steps": 1})
    (line,) = metrics("run")
    assert [group.task.index for group in recorder.groups[0]] == [0, 1, 2, 3, 4]
    assert (line["prompts"], line["prompts_kept"], line["rollouts"], line["sampling_rounds"]) == (5, 2, 20, 4)
    assert (line["groups_all_right"], line["groups_all_wrong"], line["updates"]) == (1, 1, 1)
    trained = [
        episode["task"] for episode in read_lines("run/episodes/step-000001.jsonl") if episode["advantage"] is not None
    ]
    assert trained == [1] * 4 + [4] * 4
    assert not recorder.findings


@pytest.mark.parametrize("kind", ["right", "wrong"])
def test_a_constant_reward_ends_at_the_budget_and_says_why(kind):
    """The overlong penalty makes these groups' totals differ, which must not save them."""
    recorder = dapo(*[kind] * 11, algorithm={"overlong_buffer_tokens": 8})
    assert [(line["prompts"], line["updates"]) for line in metrics("run")] == [(8, 0)] * 3
    assert f"trains on 0 of 2 groups. Dropped: 8 all {kind}" in recorder.messages("sampling-budget")[0]
    assert largest_difference("run/final", model_folder()) == 0


def test_at_the_budget_it_trains_on_what_it_has_and_the_schedule_follows_updates():
    sections = {"batch": {"max_prompts_per_step": 3}, "optimizer": {"lr": 1.0e-3, "warmup_steps": 2}}
    recorder = dapo("wrong", "right", "wrong", "mixed", "wrong", "wrong", "half", "mixed", "mixed", **sections)
    lines = metrics("run")
    assert [(line["prompts_kept"], line["updates"]) for line in lines] == [(0, 0), (1, 1), (2, 1)]
    assert [line["lr"] for line in lines] == [5e-4, 5e-4, 1e-3]
    assert "trains on 1 of 2 groups. Dropped: 2 all wrong" in recorder.messages("sampling-budget")[1]


def test_one_task_and_a_group_of_four_is_four_rollouts_here_too():
    dapo("wrong")
    assert [line["rollouts"] for line in metrics("run")] == [4, 4, 4]


def test_a_steps_tasks_stay_distinct_when_refilling_crosses_an_epoch():
    sizes = {"batch": {"max_prompts_per_step": 4}, "run": {"steps": 10}}
    recorder = dapo(*["wrong"] * 5, overrides=["data.shuffle=true"], **sizes)
    assert [len({group.task.index for group in groups}) for groups in recorder.groups] == [4] * 10


def test_a_group_without_the_filtering_score_is_dropped_and_the_run_goes_on():
    def judge(prompts):
        return [{"overall": 1, "acc": at % 2 if prompt == "mixed" else None} for at, prompt in enumerate(prompts)]

    dapo("wrong", "mixed", "mixed", rewards=[judge], algorithm={"filter_reward": "judge/acc"})
    assert [line["prompts_kept"] for line in metrics("run")] == [2, 2, 2]


def test_filtering_by_one_reward():
    rewards = [by_pattern, lambda prompts: list(range(len(prompts)))]
    dapo("wrong", "mixed", "mixed", rewards=rewards, algorithm={"filter_reward": "by_pattern"}, run={"steps": 1})
    assert (metrics("run")[0]["prompts"], metrics("run")[0]["groups_all_wrong"]) == (3, 1)
    with pytest.raises(steadyrl.InputError, match="Did you mean by_pattern"):
        dapo("mixed", algorithm={"filter_reward": "by_patern"}, run={"output": "other"})
