"""The two processes behind a user's isolated code: a worker that answers calls, and a supervisor that cleans up."""

import ctypes
import importlib
import os
import select
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

_PR_SET_CHILD_SUBREAPER = 36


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


def main(worker_module: str, connection_descriptor: int, trainer_id: int) -> None:
    if sys.platform == "linux":  # orphans become our children, even those in a session of their own
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if worker_id := os.fork():
        os.close(connection_descriptor)
        sys.exit(supervise(worker_id, trainer_id))
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    with suppress(EOFError, ConnectionError):
        importlib.import_module(worker_module).serve(Connection(connection_descriptor))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
