"""Small git repositories, made with git itself."""

import os
import subprocess
from datetime import datetime, timedelta
from pathlib import Path

ENVIRONMENT = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"} | {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "Author"), ("EMAIL", "author@example.test"))
}


class Repo:
    def __init__(self, folder="repo", start="2026-01-01T12:00:00+00:00", seconds_apart=3600):
        self.folder = Path(folder).absolute()
        self.folder.mkdir()
        self.now, self._apart = datetime.fromisoformat(start), timedelta(seconds=seconds_apart)
        self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *arguments, check=True):
        dates = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), self.now.isoformat())
        environment = os.environ | ENVIRONMENT | dates
        done = subprocess.run(["git", *arguments], cwd=self.folder, env=environment, capture_output=True, check=check)
        return done.stdout.decode().strip()

    def commit(self, files, message="edit"):
        """A file given as None is removed."""
        for name, content in files.items():
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                path.unlink()
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        self.now += self._apart
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", message)
        return self.git("rev-parse", "HEAD")

    def on(self, branch, start=None):
        self.git("checkout", "--quiet", *(("-b", branch, start) if start else (branch,)))
        return self

    def merge(self, branch, files=None):
        self.git("merge", "--no-ff", "--no-commit", branch, check=False)
        return self.commit(files or {}, "merge")


def easyr1_config(update=4, experience=16, averaging="token", lr="1.0e-6"):
    return (
        "data:\n  rollout_batch_size: 512\nworker:\n  actor:\n    global_batch_size: 128\n"
        f"    micro_batch_size_per_device_for_update: {update}\n"
        f"    micro_batch_size_per_device_for_experience: {experience}\n"
        f"    loss_avg_mode: {averaging}\n    optim:\n      lr: {lr}\n  rollout:\n    n: 5\n"
    )
