"""Becomes another program, which an Isolated's supervisor then ends along with the trainer."""

import os
from multiprocessing.connection import Connection


def serve(trainer: Connection) -> None:
    command, variables, log_path = trainer.recv()
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    os.execve(command[0], command, variables)
