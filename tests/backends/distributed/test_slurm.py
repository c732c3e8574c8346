"""The Slurm script, with two real torchrun agents. torchrun listens on every interface, so it gets only loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import Command
from tests.support.runs import largest_difference

SCRIPT = Path(__file__).parents[3] / "examples/slurm.sbatch"
SETTINGS = ["model.dtype=float64", "model.device=cpu", "optimizer.eps=1e-4"]
STAND_INS = {
    "scontrol": "printf '127.0.0.1\\n127.0.0.1\\n'",
    "srun": 'SLURM_NODEID=0 "$@" & first=$!\nSLURM_NODEID=1 "$@"\nwait $first',
}
# Switches loopback on in a new network namespace, and then runs the rest of its arguments.
LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))
os.execvp(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.slow
def test_two_nodes_learn_what_one_process_does(project):
    apart = ["unshare", "--map-root-user", "--net", sys.executable, "-c", LOOPBACK_UP]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"]).returncode:
        pytest.skip("needs network namespaces")
    for name, body in STAND_INS.items():
        Path(name).write_text(f"#!/bin/bash\nset -e\n{body}\n")
        Path(name).chmod(0o755)
    variables = {"SLURM_JOB_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "1", "SLURM_JOB_NODELIST": "node[1-2]"}
    variables |= {
        "GLOO_SOCKET_IFNAME": "lo",
        "PATH": f"{Path.cwd()}:{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    command = [*apart, "bash", SCRIPT, project, *SETTINGS, "memory.shard=true"]
    job = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=240)
    assert job.returncode == 0 and "2, each with a shard" in job.stdout, job.stderr
    assert Command("train", project, *SETTINGS, "run.output=alone").wait() == 0
    assert largest_difference("alone/final", project.parent / "run/final") < 1e-6
