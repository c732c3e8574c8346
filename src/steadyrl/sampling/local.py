"""The in-process sampler. It runs the learner's own weights and reads none of the checkpoint's generation defaults."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Literal

import torch

from steadyrl.core.episodes import Prompt, Turn
from steadyrl.core.errors import DivergedError
from steadyrl.core.findings import Notify
from steadyrl.core.recipe import Sampling
from steadyrl.model.memory import BatchLimit, Estimator
from steadyrl.model.policy import Policy
from steadyrl.model.scoring import only_allowed
from steadyrl.sampling.draw import Drawer
from steadyrl.sampling.grammar import Grammar
from steadyrl.sampling.sampler import Request

# Looking for finished rows makes the host wait for the device, so on an accelerator it is done only so often.
ACCELERATOR_TOKENS_PER_LOOK = 8
# A smaller batch needs a new CUDA graph, so there finished rows leave once they are this share of the batch.
ACCELERATOR_SHARE_TO_LEAVE = 0.25


class LocalSampler:
    def __init__(
        self,
        policy: Policy,
        stop_ids: Collection[int],
        batch_rows: int | Literal["auto"],
        notify: Notify,
        grammar: Grammar | None = None,
    ) -> None:
        self._policy, self._stop_ids, self._grammar = policy, stop_ids, grammar
        self._limit = BatchLimit("sampling_batch", batch_rows, notify)
        self._estimator = Estimator(policy.network, policy.path.shares_prefix)

    def sync(self, policy: Policy) -> None:
        self._policy = policy

    def sample(self, requests: Sequence[Request], settings: Sampling) -> list[tuple[Turn, ...]]:
        rows = [(request.prompt, seed) for request in requests for seed in request.seeds]
        longest = max(len(request.prompt.ids) for request in requests)
        estimate = self._estimator.sampling_rows(longest, len(rows) // len(requests), settings.max_new_tokens)
        extended = {request.prompt: request.extends for request in requests if request.extends}
        in_transcripts = any(request.in_transcript for request in requests)
        turns: list[Turn] = []

        def finish(size: int) -> None:
            with self._policy.network.decoding():
                for batch in self._batches(rows[len(turns) :], size):
                    turns.extend(self._generate(batch, extended if in_transcripts else None, settings))

        self._limit.run(finish, len(rows), estimate)
        ordered = iter(turns)
        return [tuple(islice(ordered, len(request.seeds))) for request in requests]

    def _batches(self, rows: list[tuple[Prompt, int]], size: int) -> Iterator[list[tuple[Prompt, int]]]:
        """Cut between prompts wherever possible, since a prompt is computed once per batch."""
        start = 0
        while start < len(rows):
            limit = min(start + size, len(rows))
            breaks = [at for at in range(start + 1, limit + 1) if at == len(rows) or rows[at][0] != rows[at - 1][0]]
            end = (breaks[-1] if self._policy.path.shares_prefix else breaks[0]) if breaks else limit
            yield rows[start:end]
            start = end

    def _generate(
        self, batch: list[tuple[Prompt, int]], extended: Mapping[Prompt, Prompt] | None, settings: Sampling
    ) -> list[Turn]:
        network, device = self._policy.network, self._policy.network.device
        prompts = {prompt: None for prompt, _ in batch}
        position = {prompt: index for index, prompt in enumerate(prompts)}
        extended = extended and {prompt: extended[prompt] for prompt in prompts if prompt in extended}
        decoder = self._policy.path.decoder(list(prompts), [position[prompt] for prompt, _ in batch], extended)
        drawer = Drawer([seed for _, seed in batch], settings)
        followers = self._grammar.follow(len(batch)) if self._grammar else None
        stop_ids = torch.tensor(sorted(self._stop_ids), dtype=torch.long, device=device)
        tokens_per_look = 1 if device.type == "cpu" else ACCELERATOR_TOKENS_PER_LOOK
        share_to_leave = 0.0 if device.type == "cpu" else ACCELERATOR_SHARE_TO_LEAVE

        tokens = torch.zeros(len(batch), settings.max_new_tokens, dtype=torch.long, device=device)
        logprobs = torch.zeros_like(tokens, dtype=torch.promote_types(network.compute_dtype, torch.float32))
        choices = torch.zeros_like(tokens)
        live = torch.arange(len(batch), device=device)
        stopped = torch.zeros_like(live, dtype=torch.bool)
        for at in range(settings.max_new_tokens):
            logits = network.logits(decoder.hidden)
            drawn = drawer.draw(only_allowed(logits, followers.next_masks(live.tolist())) if followers else logits)
            if followers:
                followers.advance(live.tolist(), drawn.tokens.tolist())
            tokens[live, at], logprobs[live, at] = drawn.tokens, drawn.logprobs
            if drawn.choices is not None:
                choices[live, at] = drawn.choices
            if at + 1 == settings.max_new_tokens:
                break
            stopped |= (drawn.tokens[:, None] == stop_ids).any(dim=1)
            if at % tokens_per_look == 0 and sum(finished := stopped.tolist()) > share_to_leave * len(live):
                if not (kept := _survivors(finished)):
                    break
                decoder.keep(kept)
                drawer.keep(kept)
                live, stopped = live[kept], stopped[kept]
            decoder.advance(tokens[live, at])

        columns = (tensor[:, : at + 1].tolist() for tensor in (tokens, logprobs, choices))
        masks: list[list[bytes]] = followers.masks if followers else [[]] * len(batch)
        return [self._turn(prompt, *row) for (prompt, _), *row in zip(batch, *columns, masks, strict=True)]

    def _turn(
        self, prompt: Prompt, tokens: list[int], logprobs: list[float], choices: list[int], masks: list[bytes]
    ) -> Turn:
        length = next((at + 1 for at, token in enumerate(tokens) if token in self._stop_ids), len(tokens))
        if not all(map(math.isfinite, logprobs[:length])):
            raise DivergedError(
                "The model's logits are no longer finite. Lower optimizer.lr, and go back to a checkpoint."
            )
        reason: Literal["stop", "length"] = "stop" if tokens[length - 1] in self._stop_ids else "length"
        counts = tuple(choices[:length]) if choices[0] else None
        return Turn(
            prompt, tuple(tokens[:length]), tuple(logprobs[:length]), reason, counts, tuple(masks[:length]) or None
        )


def _survivors(finished: list[bool]) -> list[int]:
    """The rows that go on, with the last of them moved into the gaps, so that the fewest change place."""
    count = finished.count(False)
    movers = (row for row in range(count, len(finished)) if not finished[row])
    return [next(movers) if finished[row] else row for row in range(count)]
