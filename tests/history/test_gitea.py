"""The client against a real server, which differs from GitHub in routes, paging and renames."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

import steadyrl
from steadyrl.audit.history.investigation import commit_results
from tests.support.repos import easyr1_config

GITEA = shutil.which("gitea") or shutil.which("gitea", path=Path(__file__).parents[2] / ".tools/gitea/bin")
SETTINGS = """
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
OFFLINE_MODE = true
DISABLE_SSH = true
[database]
DB_TYPE = sqlite3
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2_v1
[api]
MAX_RESPONSE_ITEMS = 3
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = false
"""


@pytest.fixture
def gitea():
    """Its address and a token."""
    if not GITEA:
        assert not os.environ.get("STEADYRL_REQUIRE_GITEA")
        pytest.skip("Gitea is not installed; run .ci/install-hosts")
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        Path(folder, "app.ini").write_text(SETTINGS.format(port=port))
        options = {"cwd": folder, "env": {"HOME": folder, "PATH": os.defpath, "GITEA_WORK_DIR": folder}}
        program = GITEA
        if os.getuid() == 0:  # it refuses to run as root, and another user may not reach the checkout
            program, options["user"] = shutil.copy(GITEA, folder), "nobody"
            for path in (folder, Path(folder, "app.ini")):
                shutil.chown(path, "nobody")
        command = [program, "--config", f"{folder}/app.ini"]
        account = ["--username", "owner", "--email", "author@example.test", "--random-password", "--access-token"]
        subprocess.run([*command, "migrate"], capture_output=True, check=True, **options)
        created = subprocess.check_output([*command, "admin", "user", "create", *account], text=True, **options)
        token = next(word for word in created.split() if len(word) == 40)
        with subprocess.Popen([*command, "web"], stdout=subprocess.DEVNULL, **options) as server:
            try:
                for _ in range(600):
                    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                        break
                    time.sleep(0.1)
                yield f"127.0.0.1:{port}", token
            finally:
                server.kill()


@pytest.mark.slow
def test_history_issues_and_commit_on_a_private_repository(gitea, repo, monkeypatch):
    address, token = gitea
    repo.commit({"old.yaml": easyr1_config(4)})
    target = repo.commit({"old.yaml": easyr1_config(1, 2)})
    repo.commit({"old.yaml": None, "examples/config.yaml": easyr1_config(1, 2, lr=0)})
    for lr in range(1, 6):
        repo.commit({"examples/config.yaml": easyr1_config(1, 2, lr=lr)})
    repo.commit({"run.sh": "python3 -m verl.trainer.main config=examples/config.yaml worker.rollout.n=8\n"})
    access = steadyrl.Access(f"http://{address}/api/v1")
    with httpx.Client(base_url=access.api_url, headers={"Authorization": f"Bearer {token}"}, trust_env=False) as api:
        api.post("/user/repos", json={"name": "before", "private": True, "default_branch": "main"}).raise_for_status()
        repo.git("push", f"http://owner:{token}@{address}/owner/before.git", "main")
        for title in ("OOM", "other", "显存不足", "other", "other", "oom too", "other"):
            api.post("/repos/owner/before/issues", json={"title": title, "closed": title == "OOM"}).raise_for_status()
        for _ in range(300):  # it takes in a push in the background
            if not api.get("/repos/owner/before").json()["empty"]:
                break
            time.sleep(0.1)
        api.patch("/repos/owner/before", json={"name": "repo"}).raise_for_status()

        monkeypatch.setenv("GITHUB_TOKEN", token)
        for file in ("examples/config.yaml", "run.sh"):
            assert steadyrl.history("owner/before", file, access=access) == steadyrl.history(repo.folder, file)
        for keywords, numbers in ((["oom", "显存"], [1, 3, 6]), (["too"], [6])):
            asked = ("examples/config.yaml", "micro_batch_size_per_device_for_update", 4, 1)
            found = steadyrl.investigate("owner/repo", *asked, keywords=keywords, access=access)
            assert (found.results["target_commit_sha"], found.results["commit_author"]) == (target, "owner")
            assert found.results["related_issue_number_list"] == numbers
            assert commit_results("owner/repo", found, "RESULTS.json", access)
            assert json.loads(api.get("/repos/owner/repo/raw/RESULTS.json").text) == found.results
