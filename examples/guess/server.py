"""A guessing game as an OpenEnv server: python examples/guess/server.py 8000"""

import random
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    number: int


class Hint(Observation):
    text: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **_):
        self._secret = random.Random(seed).randint(1, 8)
        return Hint(text="I have chosen one.")

    def step(self, action, timeout_s=None, **_):
        if action.number == self._secret:
            return Hint(text="Right.", reward=1.0, done=True)
        return Hint(text="Higher." if action.number < self._secret else "Lower.", reward=-0.1)

    @property
    def state(self):
        return State()


app = create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=16)
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
