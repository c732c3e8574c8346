"""Pools of machines, failures that the policy causes, and workers that share what they should not."""

import random
import threading
import time
from random import choice

import numpy as np
import pytest

import steadyrl
from steadyrl import Observation
from steadyrl.rollout import env_monitor
from tests.support.envs import stage
from tests.support.tiny import model_folder, train

SMALL = {"data": [{"prompt": "a"}], "sampling": {"max_new_tokens": 4}}


def machines(*names):
    """An environment on machines that can be down, and what happens on them."""
    down, busy, played = set(), set(), []

    class Remote:
        def __init__(self, url):
            self.url = url

        def reset(self, task, seed):
            self._reach()
            assert self.url not in busy
            return "ready"

        def step(self, reply):
            self._reach()
            busy.add(self.url)
            time.sleep(0.01)
            busy.remove(self.url)
            if reply == "shutdown" or self.url == "broken":
                down.update([self.url] * (reply == "shutdown"))
                raise ConnectionError("lost")
            if reply == "hang":
                threading.Event().wait(2)
            played.append(self.url)
            return Observation(reward=1, done=True)

        def _reach(self):
            if self.url in down:
                raise ConnectionError("refused")

    return {"name": Remote, "instances": [{"url": name} for name in names]}, down, played


def test_the_rest_go_on_while_a_machine_is_down_and_it_is_used_again_later():
    env, down, played = machines("a", "b", "c")
    down.add("a")
    with stage(env) as on:
        assert [episode.reward for episode in on.play("go", group_size=8)] == [1] * 8
        assert set(played) == {"b", "c"} and "'a'" in on.recorder.messages("instance-down")[0]
        down.clear()
        while on.setup.tools.pool.outages.is_down(0):
            time.sleep(0.05)
        on.play("go", group_size=8)
        assert "a" in played and on.recorder.messages("instance-back")


def test_an_outage_of_all_in_mid_episode_loses_nothing_and_is_not_blamed_on_the_policy():
    env, down, _ = machines("a")

    def reply(row):
        if row == 1 and not timer.ident:
            down.add("a")
            timer.start()
        return "go"

    timer = threading.Timer(0.7, down.clear)
    with stage(env | {"crash_reward": -1}) as on:
        assert [episode.reward for episode in on.play(reply, group_size=3)] == [1] * 3


def test_a_machine_whose_every_step_fails_is_not_blamed_on_the_policy():
    env, _, _ = machines("broken", "b")
    with stage(env | {"crash_reward": -1}) as on:
        assert [episode.reward for episode in on.play("go", group_size=8)] == [1] * 8


def test_an_action_that_kills_its_machine_is_tried_on_one_more_and_no_further():
    env, down, _ = machines(*"abcd")
    with stage(env | {"crash_reward": -1}) as on:
        episodes = on.play(lambda row: "go" if row else "shutdown", group_size=4)
        assert [episode.reward for episode in episodes] == [-1, 1, 1, 1] and len(down) == 2


def test_an_outage_that_lasts_stops_the_run():
    env, down, _ = machines("a", "b")
    with stage(env | {"outage_seconds": 0.3}) as on, pytest.raises(steadyrl.RunError, match=r"No machine.*refused"):
        down.update("ab")
        on.play("go", group_size=3)


@pytest.mark.parametrize("is_pool", [False, True])
def test_a_timeout_that_the_policy_causes_can_be_given_a_reward(is_pool):
    env, _, _ = machines("a", "b")
    env = env if is_pool else {"name": env["name"], "args": {"url": "a"}, "workers": 1}
    with stage(env | {"timeout_seconds": 0.3, "timeout_reward": -1}, rewards=[lambda completion: 5]) as on:
        episodes = on.play(lambda row: "hang" if row == 1 else "go", group_size=3)
        assert [(one.outcome, one.reward) for one in episodes] == [("finished", 6), ("timed_out", -1), ("finished", 6)]


def desktops():
    screen = {}

    class Desktop:
        def reset(self, task, seed):
            screen["typed"] = 0
            return "empty"

        def step(self, reply):
            screen["typed"] += 1
            return Observation(str(screen["typed"]), reward=float(screen["typed"] == 2))

    return Desktop


def test_workers_on_one_desktop_stop_a_run_and_fail_verify():
    env = {"name": desktops(), "max_turns": 2}
    with pytest.raises(steadyrl.RunError, match="workers share state"):
        train(env=env)
    verification = steadyrl.verify(model=str(model_folder()), **SMALL, env=env)
    assert [check.name for check in verification.checks if not check.ok] == ["independent-workers"]
    assert train("alone", ["run.steps=1"], env=env | {"workers": 1}).metrics["rewards/env"] == 1


def test_a_slow_desktop_whose_only_sign_is_its_final_score_is_found_too(monkeypatch):
    monkeypatch.setattr(env_monitor, "MIN_REPLAY_SECONDS", 0)
    monkeypatch.setattr(env_monitor, "REPLAY_SHARE", 0)
    typed = []

    class Quiet:
        def reset(self, task, seed):
            return str(typed.clear())

        def step(self, reply):
            return str(typed.append(reply))

        def score(self):
            return len(typed) == 7

    with stage({"name": Quiet, "max_turns": 7}) as on, pytest.raises(steadyrl.RunError, match="share state"):
        on.play(*"abcdefg", group_size=4)


def test_an_environment_that_changes_with_time_is_not_taken_for_a_shared_one():
    class Page:
        def reset(self, task, seed):
            time.sleep(0.04)
            self.opened = time.monotonic()
            return "a"

        def step(self, reply):
            return Observation("loading" if time.monotonic() < self.opened + 0.02 else "ready", done=True)

    assert steadyrl.verify(model=str(model_folder()), env=Page, **SMALL).ok


def test_one_address_for_many_workers_is_warned_of():
    with stage({"name": machines()[0]["name"], "args": {"url": "a"}}) as on:
        assert on.recorder.messages("shared-machine")


class Dice:
    def reset(self, task, seed):
        return self.step("")

    def step(self, reply):
        time.sleep(0.002)
        return Observation(f"{random.random()} {choice(range(1000))} {np.random.randint(1000)}")


@pytest.mark.slow
def test_an_environment_from_python_is_seeded_as_one_in_a_process_is():
    seen, before = [], (random.getstate(), random.random, np.random.randint)
    for isolate in (False, True):
        with stage({"name": Dice, "max_turns": 3, "isolate": isolate, "workers": 3}) as on:
            seen += [episode.play.exchanges for episode in on.play("a", "b", "c", group_size=4)]
    assert len(set(seen)) == 1 and len({exchange.observation for exchange in seen[0]}) == 3
    assert (random.getstate(), random.random, np.random.randint) == before


def test_an_environment_that_never_repeats_itself_is_not_taken_for_a_shared_one():
    class Clock(Dice):
        def step(self, reply):
            return Observation(str(time.monotonic_ns() % 1000))

    assert steadyrl.verify(model=str(model_folder()), **SMALL, env={"name": Clock, "max_turns": 2}).ok
