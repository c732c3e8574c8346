"""A rank that `--devices` has started. The leader does all the talking."""

import signal
import sys
from contextlib import suppress

from steadyrl.backends.distributed.rendezvous import join_starter
from steadyrl.backends.distributed.rpc import follow
from steadyrl.core.errors import SteadyError


def main(port: str, rank: str, size: str, kind: str) -> None:
    with suppress(SteadyError, KeyboardInterrupt), join_starter(int(port), int(rank), int(size), kind) as group:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        follow(group)


if __name__ == "__main__":
    main(*sys.argv[1:])
