"""Small environments, and an engine that says what it is told to."""

from contextlib import contextmanager, nullcontext

from steadyrl import Observation
from steadyrl.core.episodes import Turn
from steadyrl.rollout.groups import RolloutRequest, RolloutRound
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
    """Every episode gives `replies` in order. One may be a tuple of ids, or a function of the episode's number."""

    sampling = nullcontext

    def __init__(self, chat, replies):
        self._chat, self._replies, self.requests = chat, replies, []

    async def generate(self, request):
        self.requests.append(request)
        reply, tokenizer = self._replies[request.seed.turn or 0], self._chat.tokenizer
        said = reply(request.seed.sample) if callable(reply) else reply
        ids = said if isinstance(said, tuple) else (*tokenizer.encode(said), tokenizer.eos_token_id)
        return Turn(request.prompt, ids, (-1.0,) * len(ids), "stop" if ids[-1] == tokenizer.eos_token_id else "length")

    def release(self, holder_id):
        pass


class Stage:
    def __init__(self, setup, recorder):
        self.setup, self.recorder, self.engine = setup, recorder, None

    def play(self, *replies, group_size=1):
        """The first task's scored episodes."""
        setup, self.engine = self.setup, Scripted(self.setup.chat, replies)
        request = RolloutRequest([setup.tasks[0]], group_size, setup.recipe.sampling, (0,), steps_done=0)
        return RolloutRound(setup.tools, setup.plan, self.engine, request).result()[0].episodes


@contextmanager
def stage(env, task=None, **sections):
    defaults = {"model": {"name": vision_folder("qwen2_5_vl")}, "data": [task or {"prompt": "Do it."}], "env": env}
    job, recorder = make_job(defaults, (), sections), Recorder()
    with prepare(job.recipe, job.objects, Callbacks([recorder])) as setup:
        yield Stage(setup, recorder)
