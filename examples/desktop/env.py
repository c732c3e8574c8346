"""Drives one desktop over HTTP. Such a machine has no reset route, so a task's setup commands stand in for one."""

import httpx

from steadyrl import Observation


class Desktop:
    actions = "gui"

    def __init__(self, url):
        self._http = httpx.Client(base_url=url, timeout=30)

    def reset(self, task, seed):
        self._task = task
        for step in task["config"]:
            self._execute(step["command"])
        return self._look()

    def step(self, action):
        if action.kind == "click":
            self._execute(f"pyautogui.click{action.pixel}")
        elif action.kind == "type":
            self._execute(f"pyautogui.write({action.text!r})")
        elif action.kind == "key":
            self._execute(f"pyautogui.hotkey(*{action.key.lower().split('+')!r})")
        return self._look()

    def score(self):
        return self._http.post("/evaluate", json=self._task).raise_for_status().json()["score"]

    def close(self):
        self._http.close()

    def _execute(self, command):
        self._http.post("/execute_windows", json={"command": command}).raise_for_status()

    def _look(self):
        return Observation(image=self._http.get("/screenshot").raise_for_status().content)
