"""Starts a script that serves on a port of loopback."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(script, port=None):
    """Yields its URL."""
    port = port or free_port()
    with subprocess.Popen([sys.executable, script, str(port)]) as process:
        try:
            while process.poll() is None and not is_listening(port):
                time.sleep(0.05)
            assert process.poll() is None
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
