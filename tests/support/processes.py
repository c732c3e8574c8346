"""Real training processes that start quickly, because they are forked from one that has imported everything."""

import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

import cloudpickle

import steadyrl
from steadyrl.cli.main import main

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "steadyrl.training.loop",
        "steadyrl.api",
        "steadyrl.backends.distributed.backend",
        "transformers.models.idefics3.modeling_idefics3",
        "steadyrl.inference.vllm.engine",
        "steadyrl.model.loading",
        "transformers.models.llama.modeling_llama",
        "peft",
    ]
)
_FILE_EVENTS = ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.symlink", "os.truncate")


class Command:
    """`steadyrl ARGUMENTS` in another process, with all that it prints kept in a file."""

    def __init__(self, *arguments, die_at_file_event=None, max_file_bytes=None, environment=(), first=None):
        """`first` is called in that process, and may stand in for the command by exiting."""
        self._log = Path(f"output-{len(list(Path().glob('output-*')))}.txt").absolute()
        self._log.touch()
        options = (list(map(str, arguments)), self._log, die_at_file_event, max_file_bytes)
        options += (dict(environment), cloudpickle.dumps(first))
        self._process = _context.Process(target=_run, args=options)
        self._process.start()

    @property
    def output(self):
        return self._log.read_text()

    @property
    def running(self):
        return self._process.is_alive()

    def signal(self, number):
        os.kill(self._process.pid, number)

    def wait(self, seconds=300):
        self._process.join(seconds)
        self._process.kill()
        return self._process.exitcode


def _run(arguments, log, die_at_file_event, max_file_bytes, environment, first):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    if die_at_file_event:
        sys.addaudithook(_killer(*die_at_file_event))
    os.environ.update(environment)
    if first := cloudpickle.loads(first):
        first()
    sys.argv = [steadyrl.__name__, *arguments]
    main()


def _killer(folder, countdown):
    """kill -9, just before the process touches a file under `folder` for the nth time."""

    def hook(event, arguments):
        nonlocal countdown
        removing = event in ("os.remove", "os.rmdir")  # these may come with a path relative to an open folder
        if event in _FILE_EVENTS and (removing or str(folder) in str(arguments)):
            countdown -= 1
            if countdown == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    return hook
