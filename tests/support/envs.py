"""Small environments, and a sampler that says what it is told to."""

from contextlib import contextmanager

from steadyrl import Observation
from steadyrl.core.episodes import Turn
from steadyrl.training.arguments import make_job
from steadyrl.training.callbacks import Callbacks
from steadyrl.training.setup import prepare
from tests.support.tiny import Recorder
from tests.support.vision import picture, vision_folder


class Slides:
    """Shows a new picture each turn, and ends after a number of turns that depends on the replies."""

    def reset(self, task, seed):
        self._state = seed % 1000
        return Observation("start", picture(self._state))

    def step(self, reply):
        self._state += 1 + sum(reply.encode())
        shown = picture(self._state, width=16 + 8 * (self._state % 3))
        return Observation(f"slide {self._state % 10}", shown, reward=self._state % 5 / 4, done=self._state % 3 == 0)

    def close(self):
        pass


class Scripted:
    """Every episode gives `replies` in order. One may be a tuple of ids, or a function of the row's place."""

    def __init__(self, chat, replies):
        self._chat, self._replies, self.batches = chat, iter(replies), []

    def sample(self, requests, settings):
        self.batches.append(requests)
        reply, rows = next(self._replies), iter(range(10_000))

        def turn(prompt):
            said = reply(next(rows)) if callable(reply) else reply
            tokenizer = self._chat.tokenizer
            ids = said if isinstance(said, tuple) else (*tokenizer.encode(said), tokenizer.eos_token_id)
            return Turn(prompt, ids, (-1.0,) * len(ids), "stop" if ids[-1] == tokenizer.eos_token_id else "length")

        return [tuple(turn(request.prompt) for _ in request.seeds) for request in requests]


class Stage:
    def __init__(self, setup, recorder):
        self.setup, self.recorder, self.sampler = setup, recorder, None

    def play(self, *replies, group_size=1):
        """The first task's scored episodes."""
        setup, self.sampler = self.setup, Scripted(self.setup.chat, replies)
        groups = setup.rollouts.roll_out(self.sampler, [setup.tasks[0]], group_size, setup.recipe.sampling, (0,))
        return setup.scorer.score(groups)[0].episodes


@contextmanager
def stage(env, task=None, **sections):
    defaults = {"model": {"name": vision_folder("qwen2_5_vl")}, "data": [task or {"prompt": "Do it."}], "env": env}
    job, recorder = make_job(defaults, (), sections), Recorder()
    with prepare(job.recipe, job.objects, Callbacks([recorder])) as setup:
        yield Stage(setup, recorder)
