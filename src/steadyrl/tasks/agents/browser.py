"""MiniWoB's web tasks in a headless Chromium that is kept off the network."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from steadyrl.core.errors import InputError, did_you_mean
from steadyrl.tasks.agents.gui import Action
from steadyrl.tasks.agents.protocol import Observation

_QUIET_FLAGS = (
    "--disable-background-networking --disable-component-update --disable-sync --no-first-run --disable-quic "
    "--no-proxy-server '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1'"
)
_EPISODE_MS = 2**31 - 1  # the pages give up after 10 s, which sampling alone can take
_MODIFIERS = {"ctrl": "C", "control": "C", "alt": "A", "shift": "S", "meta": "M", "cmd": "M"}
_KEY_ALIASES = {"return": "enter", "space": " ", **{way: f"arrow{way}" for way in ("up", "down", "left", "right")}}


@dataclass(frozen=True)
class Browser:
    program: str
    driver: str


def find_browser() -> Browser | None:
    names = (os.environ.get("MINIWOB_CHROME_BINARY", ""), "chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    driver = shutil.which(os.environ.get("MINIWOB_CHROMEDRIVER") or "chromedriver")
    return Browser(program, driver) if program and driver else None


class MiniWob:
    """Plays `page`, or the page that a task names in its own `page` column. A success is worth 1, and all else 0."""

    actions = "gui"

    def __init__(self, page: str | None = None) -> None:
        if (browser := find_browser()) is None:
            raise InputError(
                "MiniWoB needs Chromium and chromedriver. On Debian, run `apt-get install chromium chromium-driver`; "
                "elsewhere set MINIWOB_CHROME_BINARY and MINIWOB_CHROMEDRIVER."
            )
        self._browser, self._default_page = browser, page
        self._scratch = tempfile.TemporaryDirectory(prefix="miniwob-", ignore_cleanup_errors=True)
        self._page: str | None = None
        self._env: Any = None
        if page is not None:
            _gym_id(page)

    def reset(self, task: Mapping[str, Any], seed: int) -> Observation:
        if not (page := task.get("page") or self._default_page):
            raise InputError("the task has no `page`. Add one, such as click-button, or use miniwob:click-button.")
        if page != self._page:
            self._open(page)
        self._env.unwrapped.instance.driver.execute_script(f"core.EPISODE_MAX_TIME = {_EPISODE_MS};")
        state, _ = self._env.reset(seed=seed)
        return Observation(image=state["screenshot"], goal=state["utterance"])

    def step(self, action: Action) -> Observation:
        if (translated := self._translated(action)) is None:
            return Observation(unparseable=True)
        state, reward, terminated, truncated, _ = self._env.step(translated)
        return Observation(image=state["screenshot"], reward=float(reward > 0), done=terminated or truncated)

    def score(self) -> float:
        """So that an episode that never reached the page scores 0, and is not left without a reward."""
        return 0.0

    def close(self) -> None:
        if self._env is not None:
            self._env.close()
        self._scratch.cleanup()

    def _open(self, page: str) -> None:
        import gymnasium
        from miniwob.reward import get_binary_reward

        if self._env is not None:
            self._env.close()
        # MiniWoB takes no flags for the browser, so a script adds them.
        script = Path(self._scratch.name) / "chromium"
        script.write_text(f'#!/bin/sh\nexec {shlex.quote(self._browser.program)} {_QUIET_FLAGS} "$@"\n')
        script.chmod(0o700)
        os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true", TMPDIR=self._scratch.name)
        os.environ.update(MINIWOB_CHROME_BINARY=str(script), MINIWOB_CHROMEDRIVER=self._browser.driver)
        self._env = gymnasium.make(_gym_id(page), reward_processor=get_binary_reward, disable_env_checker=True)
        self._page = page

    def _translated(self, action: Action) -> Any:
        create, point = self._env.unwrapped.create_action, np.array(action.pixel or (0, 0), dtype=np.float32)
        match action.kind:
            case "click":
                return create("CLICK_COORDS", coords=point)
            case "scroll":
                return create(f"SCROLL_{str(action.direction).upper()}_COORDS", coords=point)
            case "type":
                return create("TYPE_TEXT", text=action.text)
            case "key":
                index = self._key_index(str(action.key))
                return None if index is None else create("PRESS_KEY", key=index)
        return create("NONE")

    def _key_index(self, key: str) -> int | None:
        """`Enter` is MiniWoB's `<Enter>`, and `ctrl+a` its `C-a`."""
        *held, name = key.split("+") if len(key) > 1 else [key]
        name = _KEY_ALIASES.get(name.lower(), name if len(name) == 1 and not held else name.lower())
        wanted = "".join(f"{_MODIFIERS.get(one.lower(), one)}-" for one in held) + (f"<{name}>" if name[1:] else name)
        known = list(self._env.unwrapped.action_space_config.allowed_keys)
        matches = (at for at, one in enumerate(known) if wanted == one or (name[1:] and wanted.lower() == one.lower()))
        return next(matches, None)


def _gym_id(page: str) -> str:
    import gymnasium
    import miniwob

    gymnasium.register_envs(miniwob)
    pages = {
        name.removeprefix("miniwob/").rpartition("-v")[0]: name for name in gymnasium.registry if "miniwob/" in name
    }
    if page not in pages:
        raise InputError(f"MiniWoB has no page called {page}. {did_you_mean(page, pages)}")
    return pages[page]
