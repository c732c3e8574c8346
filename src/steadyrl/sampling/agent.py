"""Plays episodes in environments: each turn of all running episodes is one batch, and they step at the same time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from steadyrl.core.agent import EnvSpec
from steadyrl.core.episodes import Episode, Prompt, Task, Turn
from steadyrl.core.errors import RunError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.recipe import Sampling
from steadyrl.core.seeds import derive_seed
from steadyrl.core.text import counted
from steadyrl.model.chains import continues
from steadyrl.model.chat import Chat, UnusableImage
from steadyrl.sampling.sampler import Request, Sampler
from steadyrl.tasks.agents.game import Game, Style
from steadyrl.tasks.agents.pool import EnvPool
from steadyrl.tasks.agents.worker import Finish
from steadyrl.tasks.isolation import Lost

MAX_DEAD_WAVES = 5  # an environment that fails in every episode this often in a row stops the run
MIN_DEAD_EPISODES = 32  # but not before this many episodes, however few run at once


@dataclass(frozen=True)
class Seat:
    """An episode that is yet to be played."""

    task: Task
    seed: int  # for its replies
    start_seed: int  # for the environment; the same throughout a group


@dataclass
class _Running:
    seat: Seat
    game: Game
    turns: list[Turn] = field(default_factory=list)


class Agent:
    def __init__(self, pool: EnvPool, spec: EnvSpec, style: Style, chat: Chat, workers: int, notify: Notify) -> None:
        self._pool, self._spec, self._style, self._chat = pool, spec, style, chat
        self._workers, self._notify = workers, notify
        self._dead_waves = self._dead_episodes = 0
        self._misspelt: set[tuple[str, str]] = set()

    def play(
        self, sampler: Sampler, seats: Sequence[Seat], settings: Sampling, max_prompt_tokens: int | None
    ) -> list[Episode]:
        episodes: list[Episode] = []
        for first in range(0, len(seats), self._workers):
            wave = [
                _Running(seat, Game(seat.task, self._spec, self._style, seat.start_seed))
                for seat in seats[first : first + self._workers]
            ]
            self._play_wave(sampler, wave, settings, max_prompt_tokens)
            for one in wave:
                play = one.game.play()
                answered = one.turns and (play.ending == "done" or not self._spec.tools)  # a tool's call is no answer
                answer = play.exchanges[-1].reply if answered else ""
                episodes.append(Episode(tuple(one.turns), answer, play=play))
            self._report_failures(wave)
            self._report_milestones(wave)
        return episodes

    def _play_wave(self, sampler: Sampler, wave: list[_Running], settings: Sampling, limit: int | None) -> None:
        for slot, seen in self._pool.call({slot: one.game.reset for slot, one in enumerate(wave)}).items():
            wave[slot].game.begin(seen)
        while sharers := self._next_prompts(wave, limit):
            requests = [self._request(prompt, [wave[slot] for slot in slots]) for prompt, slots in sharers.items()]
            steps = {}
            for slots, turns in zip(sharers.values(), sampler.sample(requests, settings), strict=True):
                for slot, turn in zip(slots, turns, strict=True):
                    wave[slot].turns.append(turn)
                    if step := wave[slot].game.act(self._chat.decode(turn.spoken_ids)):
                        steps[slot] = step
            for slot, seen in self._pool.call(steps).items():
                wave[slot].game.observe(seen)
        if self._pool.traits.scores:
            whole = (slot for slot, one in enumerate(wave) if one.game.ending != "env_failed")
            for slot, seen in self._pool.call(dict.fromkeys(whole, Finish())).items():
                wave[slot].game.finish(seen)

    def _request(self, prompt: Prompt, sharers: Sequence[_Running]) -> Request:
        seeds = tuple(derive_seed(one.seat.seed, len(one.turns)) for one in sharers)
        before = next((turn.prompt for turn in sharers[0].turns[-1:] if continues(turn, prompt)), None)
        return Request(prompt, seeds, self._style.transcript, before)

    def _next_prompts(self, wave: list[_Running], limit: int | None) -> dict[Prompt, list[int]]:
        """The episodes that go on, by the prompt that they share."""
        sharers: dict[Prompt, list[int]] = {}
        for slot, one in enumerate(wave):
            if one.game.ending:
                continue
            try:
                prompt = next_prompt(self._chat, one.game, one.turns)
            except UnusableImage as error:
                one.game.fail(Lost(f"gave an image that cannot be used: {error.reason}", False))
                continue
            if limit is None or len(prompt.ids) <= limit:
                sharers.setdefault(prompt, []).append(slot)
            elif one.turns:
                one.game.ending = "context_full"
            else:
                what = f"began with a prompt of {len(prompt.ids)} tokens, over the limit of {limit}"
                one.game.fail(Lost(what, False))
        return sharers

    def _report_failures(self, wave: list[_Running]) -> None:
        failed = [one for one in wave if one.game.ending == "env_failed"]
        all_failed = len(failed) == len(wave)
        self._dead_waves = self._dead_waves + 1 if all_failed else 0
        self._dead_episodes = self._dead_episodes + len(wave) if all_failed else 0
        if not failed:
            return
        cause = f"The environment {failed[0].game.play().error}, on {failed[0].seat.task.place}."
        if self._dead_waves >= MAX_DEAD_WAVES and self._dead_episodes >= MIN_DEAD_EPISODES:
            raise RunError(f"{cause} It has failed in {self._dead_episodes} episodes in a row. Mend it.")
        message = f"{cause} It is restarted, and {counted(len(failed), 'episode')} had to be left out."
        self._notify(Finding("env-failed", "warning", message, _advice(failed[0].game.failure)))

    def _report_milestones(self, wave: list[_Running]) -> None:
        for game in (one.game for one in wave if one.game.misspelt and one.game.misspelt not in self._misspelt):
            assert game.misspelt is not None
            self._misspelt.add(game.misspelt)
            message = (
                f"The environment reports the milestone {game.misspelt[0]!r}, which {game.task.place} does not have."
            )
            self._notify(Finding("unknown-milestone", "warning", message, f"Did you mean {game.misspelt[1]!r}?"))


def _advice(failure: Lost | None) -> str | None:
    if failure and failure.timed_out:
        return "If it is only slow, raise env.timeout_seconds."
    if failure and "'str' object has no attribute" in failure.what:
        return 'To be stepped with an Action in place of text, give it `actions = "gui"`.'
    return None


def next_prompt(chat: Chat, game: Game, turns: Sequence[Turn]) -> Prompt:
    view = game.view()
    messages = [chat.defused(message) for message in view.messages]
    if view.continues:
        return chat.extend(turns[-1], messages, view.images, game.task.place)
    return chat.render_messages(messages, view.images, game.task.place)
