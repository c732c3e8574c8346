"""Whole-process time and peak memory of `steadyrl history`, as one file's revisions grow."""

import subprocess
import tempfile

from benchmarks.processes import timed

KEYS = 200


def make_repository(folder: str, revisions: int) -> None:
    values, stream = [0] * KEYS, []
    for number in range(revisions):
        values[number * 7 % KEYS] = number
        text = "".join(
            f"section_{at // 20}:\n" * (at % 20 == 0) + f"  key_{at}: {value}\n" for at, value in enumerate(values)
        )
        header = f"commit refs/heads/main\ncommitter A <a@example.test> {1_700_000_000 + number} +0000\ndata 0\n"
        stream.append(f"{header}M 100644 inline config.yaml\ndata {len(text)}\n{text}\n")
    subprocess.run(["git", "init", "--quiet", "--bare", "--initial-branch=main", folder], check=True)
    subprocess.run(["git", "-C", folder, "fast-import", "--quiet"], input="".join(stream).encode(), check=True)


if __name__ == "__main__":
    for revisions in (500, 1000, 5000):
        with tempfile.TemporaryDirectory() as folder:
            make_repository(folder, revisions)
            print(f"{revisions:>5} revisions: {timed('history', folder, 'config.yaml', '--json')}")
