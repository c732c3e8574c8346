"""The two processes behind an isolated reward: a worker that answers calls, and a supervisor that cleans up."""

import ctypes
import os
import random
import select
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

import cloudpickle
import psutil

from steadyrl.core.errors import InputError
from steadyrl.tasks.rewards.lookup import find_function
from steadyrl.tasks.rewards.styles import RewardFunction

_PR_SET_CHILD_SUBREAPER = 36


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


def supervise(worker_id: int, trainer_id: int) -> int:
    """Wait until the worker ends, or the trainer dies or writes to standard input. Returns a shell's exit code."""
    for number in (signal.SIGTERM, signal.SIGHUP):  # a scheduler sends these to every process of a job
        signal.signal(number, signal.SIG_IGN)
    code = 0
    while os.getppid() == trainer_id and not select.select([sys.stdin], [], [], 0.05)[0]:
        ended, status = os.waitpid(-1, os.WNOHANG)
        while ended not in (0, worker_id):  # orphans that were adopted
            ended, status = os.waitpid(-1, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            break
    with suppress(ChildProcessError):  # raised once no child is left
        while True:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            with suppress(OSError):
                os.killpg(worker_id, signal.SIGKILL)  # finds orphans on systems that do not hand them to us
            os.wait()
    return code if code >= 0 else 128 - code


def main(connection_descriptor: int, trainer_id: int) -> None:
    if sys.platform == "linux":  # orphans become our children, even those in a session of their own
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if worker_id := os.fork():
        os.close(connection_descriptor)
        sys.exit(supervise(worker_id, trainer_id))
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    with suppress(EOFError, ConnectionError):
        serve(Connection(connection_descriptor))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
