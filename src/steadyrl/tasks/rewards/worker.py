"""What runs inside an isolated reward's process."""

import random
import sys
from multiprocessing.connection import Connection

import cloudpickle

from steadyrl.core.errors import InputError
from steadyrl.tasks.rewards.lookup import find_function
from steadyrl.tasks.rewards.styles import RewardFunction


def serve(trainer: Connection) -> None:
    source, args, answer_column = trainer.recv()
    try:
        function = find_function(source, args) if isinstance(source, str) else cloudpickle.loads(source)
        reward = RewardFunction(function, args, answer_column)
    except InputError as error:
        trainer.send(error)
        return
    trainer.send(reward.needs)
    while True:
        call = trainer.recv()
        # A reward that draws random numbers then gives the same ones in a resumed run.
        random.seed(call.seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(call.seed % 2**32)
        trainer.send(reward(call))
