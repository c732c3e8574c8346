"""Episodes in environments, with scripted replies."""

import re
import threading
from pathlib import Path

import psutil
import pytest

from steadyrl import Observation, build_agent_messages
from steadyrl.core.errors import InputError, RunError
from tests.support.envs import Slides, stage
from tests.support.vision import TEMPLATE, picture


class Echo:
    def reset(self, task, seed):
        return Observation("ready")

    def step(self, reply):
        return Observation(f"got {reply}", reward=0.25, done=reply == "end", milestones=reply.split())


class Screen:
    """A click on the left half changes the picture."""

    actions = "gui"

    def reset(self, task, seed):
        self.shown, self.clicks = 0, []
        return Observation(image=picture(0, 200, 100), goal="Click left.")

    def step(self, action):
        if action.kind == "click":
            self.shown += action.pixel[0] < 100
        return Observation(image=picture(self.shown, 200, 100))

    def score(self):
        return self.shown


def test_a_transcript_is_what_the_template_would_render():
    with stage(Echo) as on:
        (episode,) = on.play("one", "two", "end")
        roles = ["user", "assistant"] * 2 + ["user"]
        texts = ["Goal: Do it.\n\nready", "one", "got one", "two", "got two"]
        messages = [{"role": r, "content": [{"type": "text", "text": t}]} for r, t in zip(roles, texts, strict=True)]
        expected = on.setup.chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert episode.turns[2].prompt.text == expected
        assert list(episode.turns[2].prompt.ids) == on.setup.chat.tokenizer.encode(expected)
        assert (episode.reward, episode.outcome, episode.text) == (0.75, "finished", "end")
        assert on.recorder.model_plan.first_prompt == episode.turns[0].prompt
        assert not on.recorder.messages("template-rewrites-history")


def test_a_reply_keeps_its_sampled_ids_and_a_cut_one_gets_its_separator():
    with stage(Echo) as on:
        tokenizer = on.setup.chat.tokenizer
        spelled_out = tuple(tokenizer.convert_tokens_to_ids(["a", "b", "c"]))
        assert len(tokenizer.encode("abc")) == 1
        ((first, second),) = (episode.turns for episode in on.play(spelled_out, "end"))
        assert second.prompt.ids[: len(first.prompt.ids) + 4] == (
            *first.prompt.ids,
            *spelled_out,
            tokenizer.eos_token_id,
        )


def test_a_template_that_rewrites_history_is_pointed_out():
    thinking = TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    with stage(Echo, data={"chat_template": thinking}) as on:
        assert on.recorder.messages("template-rewrites-history")


def test_control_tokens_in_an_observation_stay_text():
    with stage(Echo) as on:
        tokenizer = on.setup.chat.tokenizer
        spelled_out = tuple(id_ for letter in "<|image_pad|><|im_start|>" for id_ in tokenizer.encode(letter))
        ids = on.play(spelled_out, "end")[0].turns[1].prompt.ids
        assert [ids.count(tokenizer.convert_tokens_to_ids(t)) for t in ("<|image_pad|>", "<|im_start|>")] == [0, 4]


def test_a_fresh_prompt_is_the_public_functions_with_the_latest_screenshot_and_a_short_history():
    with stage({"name": Screen, "history_turns": 2}) as on:
        (episode,) = on.play("click(0.1, 0.5)", "So: CLICK(x=0.495, y=0)", "WAIT()", "DONE()")
        messages = build_agent_messages("Click left.", ["CLICK(x=0.495, y=0.00)", "WAIT()"])
        shown = episode.turns[3].prompt.images
        assert episode.turns[3].prompt == on.setup.chat.render_messages(messages, shown, "")
        assert [[image.open() for image in turn.prompt.images] for turn in episode.turns] == [
            [picture(seed, 200, 100)] for seed in (0, 1, 2, 2)
        ]
        assert (episode.reward, episode.outcome) == (2, "finished")


@pytest.mark.parametrize(
    ("env", "task", "replies", "outcome", "reward"),
    [
        ({"name": Screen}, {}, ["CLICK(0, 0)", "um"], "unparseable", 1),
        ({"name": Screen, "on_unparseable": "continue"}, {}, ["um", "CLICK(0, 0)", "DONE()"], "finished", 1),
        ({"name": Screen}, {}, ["CLICK(1, 0)", "CLICK(0, 0)", "CLICK(1, 0)", "WAIT()", "KEY(a)", "KEY(b)"], "stuck", 1),
        ({"name": Screen, "stuck_turns": 0, "max_turns": 5}, {}, ["KEY(a)"] * 5, "turn_limit", 0),
        ({"name": Screen}, {"max_turns": "2"}, ["CLICK(0, 0)"] * 2, "turn_limit", 2),
        ({"name": Echo}, {}, ["a", "b", "b", "b"], "stuck", 1),
        ({"name": Echo, "weight": 2}, {"milestones": {"a": 1, "z": 8}}, ["a", "a b", "end"], "finished", 3.5),
        ({"name": Echo}, {"milestones": [{"name": "m", "pattern": "got e"}]}, ["end"], "finished", 0.75),
        ({"name": Echo}, {}, ["a" * 1000], "context_full", 0.25),
    ],
)
def test_how_an_episode_ends_and_what_it_earns(env, task, replies, outcome, reward):
    with stage(env, {"prompt": "Go.", **task}) as on:
        (episode,) = on.play(*replies)
        assert (len(episode.turns), episode.outcome, episode.reward) == (len(replies), outcome, reward)


def test_an_async_environment_with_its_own_kinds_of_text_and_a_misspelt_milestone():
    Path("mine.py").write_text(
        "import enum\nfrom steadyrl import Observation\nM = enum.StrEnum('M', ['Opened'])\nclass Mine:\n"
        "    def __init__(self, action_names): self.names = action_names\n"
        "    async def reset(self, task, seed): return Observation(M.Opened)\n"
        "    async def step(self, reply): return Observation(reward=len(self.names), done=True, milestones=M.Opened)\n"
    )
    with stage({"name": "mine.py", "args": {"action_names": ["a", "b"]}}, {"milestones": ["open"]}) as on:
        assert on.play("a")[0].reward == 2
        assert "'opened'" in on.recorder.messages("unknown-milestone")[0]


@pytest.mark.parametrize(
    ("seen", "outcome", "shown"),
    [
        (Observation(), "turn_limit", 0),
        (Observation(image=picture(5, 200, 100), unparseable=True), "turn_limit", 5),
        (Observation(image=picture(0, 900, 2)), "env_failed", 0),
    ],
)
def test_the_screen_after_an_odd_observation(seen, outcome, shown):
    odd = type("Odd", (Screen,), {"step": lambda self, action: seen})
    with stage({"name": odd, "max_turns": 2, "on_unparseable": "continue"}) as on:
        (episode,) = on.play("WAIT()", "WAIT()")
        assert (episode.outcome, episode.turns[-1].prompt.images[0].open()) == (outcome, picture(shown, 200, 100))


def test_a_task_is_measured_with_its_wording():
    data = {"train": [{"prompt": "a"}, {"prompt": "b" * 30}], "max_prompt_tokens": 80, "overlong": "drop"}
    with stage({"name": Echo, "wording": {"guidance": "g" * 30}}, data=data) as on:
        assert len(on.setup.tasks) == 1


def test_reward_functions_see_the_transcript_and_add_to_the_environments():
    def length(completion, transcript):
        return len(transcript) + (completion == transcript[-1]["reply"] == "end") * 10

    with stage(Echo, rewards=[length]) as on:
        (episode,) = on.play("a", "end")
        assert (episode.rewards, episode.reward) == ({"env": 0.5, "length": 12}, 12.5)


@pytest.mark.slow
def test_a_group_starts_alike_and_steps_at_the_same_time():
    everyone = threading.Barrier(4, timeout=20)

    class Meeting(Slides):
        def step(self, reply):
            everyone.wait()  # passes only if all four are in step() at once
            return Observation(reply, reward=1)

    with stage({"name": Meeting, "max_turns": 2}, batch={"group_size": 4}) as on:
        episodes = on.play(lambda row: "ab"[row % 2], "c", group_size=4)
        assert [len({episode.turns[turn].prompt for episode in episodes}) for turn in (0, 1)] == [1, 2]
        assert [episode.reward for episode in episodes] == [2] * 4


FLAKY = """
import os, subprocess, time
from steadyrl import Observation

class Flaky:
    def reset(self, task, seed):
        return Observation("ready")

    def step(self, reply):
        if reply == "hang":
            open("child", "w").write(str(subprocess.Popen(["sleep", "600"]).pid))
            time.sleep(600)
        if reply == "crash":
            os._exit(3)
        if reply == "raise":
            raise OSError("the screen went dark")
        image = b"\\x89PNG\\r\\n" if reply == "torn" else None
        return Observation(image=image, reward=float("nan") if reply == "nan" else 1, done=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("hang", "timed out after 3 s"),
        ("crash", "exit code 3"),
        ("raise", "OSError: the screen went dark at .*flaky.py:16"),
        ("torn", "the image is damaged"),
        ("nan", "the reward nan"),
    ],
)
def test_a_failed_episode_is_left_out_and_its_environment_restarted(fault, cause):
    Path("flaky.py").write_text(FLAKY)
    seen = []
    rewards = [lambda completions: seen.extend(completions) or [1] * len(completions)]
    with stage({"name": "flaky.py", "timeout_seconds": 3}, rewards=rewards) as on:
        episodes = on.play(lambda row: fault if row == 1 else "fine", group_size=3)
        assert [(one.outcome, one.reward) for one in episodes] == [
            ("finished", 2),
            ("env_failed", None),
            ("finished", 2),
        ]
        assert seen == ["fine", "fine"]
        (message,) = on.recorder.messages("env-failed")
        assert re.search(cause, message)
        assert fault != "hang" or not psutil.pid_exists(int(Path("child").read_text()))
        assert [one.reward for one in on.play("fine", group_size=3)] == [2, 2, 2]


def test_a_hung_thread_is_left_behind_and_replaced():
    release = threading.Event()

    class Hangs(Echo):
        def step(self, reply):
            return super().step("end") if reply == "end" or release.wait(60) else None

    with stage({"name": Hangs, "timeout_seconds": 0.5}) as on:
        assert [on.play(reply)[0].outcome for reply in ("hang", "end")] == ["env_failed", "finished"]
        release.set()


def test_an_environment_that_always_fails_stops_the_run():
    Path("flaky.py").write_text(FLAKY)
    with stage({"name": "flaky.py", "isolate": False}) as on, pytest.raises(RunError, match=r"went dark.*in a row"):
        for _ in range(5):
            on.play("raise", group_size=8)


def test_a_conversation_is_no_instruction():
    task = {"prompt": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    with pytest.raises(InputError, match=r"row 1.*one instruction"), stage(Echo, task):
        pass


class OldStyle(Echo):
    def reset(self, task, seed):
        return "state", {}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("missing.py:Env", "does not exist"),
        ("Echo", "name it as file.py:Class"),
        (dict, "no reset method"),
        (Echo(), "Pass the class"),
        (OldStyle, r"reset returned \('state', \{\}\)\. Return a steadyrl\.Observation"),
        ({"name": Echo, "args": {"size": 1}}, "takes no arguments"),
    ],
)
def test_an_unusable_environment_is_refused_before_the_model_loads(env, message):
    with pytest.raises(InputError, match=message), stage(env):
        pass
