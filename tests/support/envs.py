"""Small environments, and an engine that says what it is told to."""

import atexit
import functools
import re
import shutil
import tempfile
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path

from steadyrl import Observation
from steadyrl.core.episodes import Turn
from steadyrl.rollout.groups import RolloutRequest, RolloutRound
from steadyrl.training.arguments import make_job
from steadyrl.training.callbacks import Callbacks
from steadyrl.training.setup import prepare
from tests.support.talkers import byte_tokenizer, saved, text_model
from tests.support.tiny import Recorder
from tests.support.vision import picture, vision_folder

# What ends a turn that calls a tool, in the order in which a template is searched for them.
END_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|observation|>", "<|call|>", "<|tool_response>", "</s>")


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
        turn = request.seed.turn or 0
        if turn > 10_000:  # an agent's calls are seeded by their content
            turn = sum(earlier.seed.sample == request.seed.sample for earlier in self.requests)
        self.requests.append(request)
        reply, tokenizer = self._replies[turn], self._chat.tokenizer
        said = reply(request.seed.sample) if callable(reply) else reply
        ids = (
            said
            if isinstance(said, tuple)
            else (*tokenizer.encode(said, add_special_tokens=False), tokenizer.eos_token_id)
        )
        return Turn(request.prompt, ids, (-1.0,) * len(ids), "stop" if ids[-1] == tokenizer.eos_token_id else "length")

    def release(self, holder_id):
        pass


@functools.cache
def templated_model(name):
    """A tiny random model with one of the chat templates that TRL ships, and that template's special tokens."""
    template = (Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()
    eos = next(end for end in END_TOKENS if end in template + "</s>")
    special = sorted(set(re.findall(r"<\|[\w\"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]", template)) - {eos})
    tokenizer = byte_tokenizer(template, ["<s>", *special], eos, bos_token="<s>", pad_token=eos)
    folder = tempfile.mkdtemp(prefix=f"tiny-{name}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return saved(text_model(tokenizer, max_position_embeddings=8192), tokenizer, folder)


class Stage:
    def __init__(self, setup, recorder):
        self.setup, self.recorder, self.engine = setup, recorder, None

    def play(self, *replies, group_size=1):
        """The first task's scored episodes."""
        setup, self.engine = self.setup, Scripted(self.setup.chat, replies)
        request = RolloutRequest([setup.tasks[0]], group_size, setup.recipe.sampling, (0,), steps_done=0)
        (self.group,) = RolloutRound(setup.tools, setup.plan, self.engine, request).result()
        return self.group.episodes


@contextmanager
def stage(env=None, task=None, **sections):
    defaults = {"model": {"name": vision_folder("qwen2_5_vl")}, "data": [task or {"prompt": "Do it."}], "env": env}
    if "template" in sections:
        defaults["model"] = {"name": templated_model(sections.pop("template"))}
    job, recorder = make_job(defaults, (), sections), Recorder()
    with prepare(job.recipe, job.objects, Callbacks([recorder])) as setup:
        yield Stage(setup, recorder)
