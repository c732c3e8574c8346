"""Asks an engine for replies, as episodes would."""

import asyncio

from steadyrl.core.concurrency import Background
from steadyrl.core.recipe import Sampling
from steadyrl.core.seeds import ReplySeed
from steadyrl.inference.engine import AsyncEngine, Request
from steadyrl.inference.local import LocalCore
from steadyrl.inference.token_sampler import TokenSampler
from tests.support.tiny import make_recipe, make_tokenizer


def group(prompt, size, name=0, **sampling):
    settings = Sampling(**sampling)
    return [Request(prompt, ReplySeed((name,), sample), settings) for sample in range(size)]


def local_engine(policy, stop_ids=(), notify=print, in_env=False, **memory):
    recipe = make_recipe(memory=memory, env={"name": "unused.py"} if in_env else None)
    return AsyncEngine(LocalCore(policy, recipe, TokenSampler(stop_ids, None, make_tokenizer().decode), notify))


def run_all(engine, coroutines):
    async def gather():
        return await asyncio.gather(*coroutines)

    with engine.sampling():
        return Background(gather()).result()


def generate(engine, *groups):
    return run_all(engine, [engine.generate(request) for requests in groups for request in requests])


def count_tokens(policy):
    """A list that gets, for each pass, the number of tokens that enter the model."""
    counts = []
    policy.network.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    return counts
