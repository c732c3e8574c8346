"""Has a vLLM server score given tokens, as a teacher does. Its weights are never touched."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

from steadyrl.core.concurrency import Background, on_new_thread
from steadyrl.core.episodes import Prompt, Turn
from steadyrl.core.errors import InputError, RunError, did_you_mean
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.imitation import Teacher
from steadyrl.core.text import excerpt
from steadyrl.core.vllm import Vllm
from steadyrl.inference.vllm.messages import Messages
from steadyrl.inference.vllm.server import Refused, Server
from steadyrl.model.chat import Chat
from steadyrl.model.info import ModelInfo
from steadyrl.model.merged_sequence import MergedSequence
from steadyrl.model.teacher_info import SAME_VOCABULARY

REQUESTS_AT_ONCE = 64
_IDS_PER_COMPARISON = 50_000


class ScoringServer:
    def __init__(self, teacher: Teacher, info: ModelInfo, chat: Chat) -> None:
        """`info` and `chat` are the policy's."""
        assert teacher.server
        settings = Vllm(servers=(teacher.server,), timeout_seconds=teacher.timeout_seconds, retries=teacher.retries)
        self._server = Server(teacher.server, settings, "teacher")
        self.name, self._info, self._messages = teacher.name, info, Messages(info, chat)
        self.context_tokens: int | None = None
        self._shares_prompts = True

    def close(self) -> None:
        self._server.close()

    def admit(self, notify: Notify) -> None:
        url = self._server.url
        try:
            served = {model["id"]: model for model in self._server.ask("/v1/models")["data"]}
            self.name = self.name or next(iter(served))
            if self.name not in served:
                raise InputError(f"vLLM at {url} does not serve {self.name}. {did_you_mean(self.name, served)}")
            self.context_tokens = served[self.name].get("max_model_len")
            self._compare_vocabularies()
            self._try_scoring(notify)
        except (LookupError, TypeError, StopIteration):
            raise InputError(f"{url} does not answer as vLLM 0.35 does. Check teacher.server.") from None
        except RunError as error:
            raise InputError(f"{error} Check teacher.server.") from None

    def _compare_vocabularies(self) -> None:
        tokenizer, rows = self._info.tokenizer, self._info.config.get_text_config().vocab_size
        ids = sorted(id_ for id_ in set(tokenizer.get_vocab().values()) - self._info.banned_ids if id_ < rows)
        for part in (ids[first : first + _IDS_PER_COMPARISON] for first in range(0, len(ids), _IDS_PER_COMPARISON)):
            ours = str(tokenizer.decode(part))
            theirs = self._server.ask("/detokenize", {"model": self.name, "tokens": part})["prompt"]
            if theirs.replace(" ", "") != ours.replace(" ", ""):  # tokenizers tidy the spaces in their own ways
                at = next((at for at, pair in enumerate(zip(ours, theirs, strict=False)) if len(set(pair)) > 1), -40)
                raise InputError(
                    f"The teacher {self.name} has another vocabulary: it spells {excerpt(theirs[at:][:40])} where the "
                    f"policy spells {excerpt(ours[at:][:40])}. {SAME_VOCABULARY}"
                )

    def _try_scoring(self, notify: Notify) -> None:
        """Only a server that takes `prompt_logprob_start` stops reading its cache where the scored tokens begin."""
        ids = tuple(self._info.tokenizer.encode("one two three four", add_special_tokens=False))
        trial = MergedSequence((Turn(Prompt("", ids), ids, (0.0,) * len(ids), "length"),))
        try:
            self._score(trial, uses_cache=True)
        except Refused as error:
            if error.status != 400:
                raise
            self._shares_prompts = False
            self._score(trial, uses_cache=False)
            message = f"vLLM at {self._server.url} reads a prompt again for each rollout that it scores."
            notify(Finding("teacher-repeats-prompts", "note", message, "Version 0.35 reads it once for each group."))

    def logprobs(self, sequences: Sequence[MergedSequence], uses_cache: bool = True) -> list[list[float]]:
        """Of each sampled token. One sequence of each prompt goes first, so that the others find it in the cache."""
        by_prompt: dict[Prompt, list[int]] = defaultdict(list)
        for index, sequence in enumerate(sequences):
            by_prompt[sequence.prompt].append(index)
        found: dict[int, list[float]] = {}
        places = asyncio.Semaphore(REQUESTS_AT_ONCE)

        async def score(index: int) -> None:
            async with places:
                found[index] = await on_new_thread(self._score, sequences[index], uses_cache and self._shares_prompts)

        async def score_group(indices: list[int]) -> None:
            await score(indices[0])
            await asyncio.gather(*map(score, indices[1:]))

        async def score_all() -> None:
            await asyncio.gather(*map(score_group, by_prompt.values()))

        Background(score_all()).result()
        return [found[index] for index in range(len(sequences))]

    def _score(self, sequence: MergedSequence, uses_cache: bool) -> list[float]:
        ids, first = sequence.ids, len(sequence.prompt.ids)
        sampling = {"max_tokens": 1, "detokenize": False, "prompt_logprobs": 0}
        if uses_cache:
            sampling |= {"prompt_logprob_start": first - 1, "skip_reading_prefix_cache": False}
        body = self._messages.request(Prompt("", ids, sequence.turns[-1].prompt.images), sampling)
        try:
            reply = self._server.ask("/inference/v1/generate", body | {"model": self.name})
            if tuple(reply["prompt_token_ids"]) != ids:
                raise RunError(
                    f"vLLM at {self._server.url} shows images in other tokens. Give it the same pixel limits."
                )
            scored = zip(ids, reply["prompt_logprobs"], sequence.loss_mask, strict=True)
            values = [float(entry[str(id_)]["logprob"]) for id_, entry, is_sampled in scored if is_sampled]
        except Refused as error:
            advice = " Start the teacher with --enable-scale-out." if error.status == 404 else ""
            raise Refused(f"{error}{advice}", error.status) from None
        except (LookupError, TypeError, ValueError):
            raise RunError(f"vLLM at {self._server.url} left tokens unscored. A teacher needs 0.32 or newer.") from None
        if max(values) > 1e-3:
            raise RunError(f"vLLM at {self._server.url} gave logits. Start the teacher without --logprobs-mode.")
        return values
