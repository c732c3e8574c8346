"""What runs inside an isolated reward's process."""

from multiprocessing.connection import Connection

import cloudpickle

from steadyrl.core.errors import InputError
from steadyrl.tasks.rewards.lookup import find_function
from steadyrl.tasks.rewards.styles import RewardFunction
from steadyrl.tasks.user_code import seed_globals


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
        if call.seed is not None:  # a reward that draws random numbers then gives the same ones in a resumed run
            seed_globals(call.seed)
        trainer.send(reward(call))
