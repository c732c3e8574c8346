"""Requests with one prompt as one call of /inference/v1/generate, and its reply as turns."""

import base64
import io
import json
from dataclasses import replace
from typing import Any

from steadyrl.core.episodes import Prompt, TokenIds, Turn
from steadyrl.core.errors import DivergedError, RunError
from steadyrl.core.images import ImageRef
from steadyrl.inference.engine import Request
from steadyrl.inference.stop_strings import cut_at_stop_string
from steadyrl.model.chat import Chat
from steadyrl.model.image_reader import ImageReader
from steadyrl.model.info import ModelInfo

SEED_SPACING = 2**20  # reply i gets the request's seed plus i, and no group is this large
FLOOR = -9999.0  # vLLM's spelling of a log-prob that is not finite
_BANNED = -1e9
_MAX_BIASED_IDS, _MAX_STOP_STRINGS = 1024, 4  # in one request


def vllm_seed(request: Request) -> int:
    """A group's seeds are consecutive, so its replies are the same whether they are asked for together or apart."""
    return replace(request.seed, sample=0).value // SEED_SPACING * SEED_SPACING + request.seed.sample


class Messages:
    def __init__(self, info: ModelInfo, chat: Chat) -> None:
        self._stop_ids, self._images, self._spell = chat.stop_ids, info.images, chat.replies.spell
        self._banned = sorted(id_ for id_ in info.banned_ids if id_ < info.config.get_text_config().vocab_size)
        # Beyond vLLM's limit, image placeholders come first. The rest are padding, which a model all but never draws.
        self._biased = sorted(self._banned, key=lambda id_: id_ not in chat.image_ids)[:_MAX_BIASED_IDS]

    def body(self, request: Request, replies: int, lists_choices: bool) -> dict[str, Any]:
        """Every field that shapes the distribution is given, so that no default of the server's can."""
        prompt, settings = request.prompt, request.sampling
        sampling: dict[str, Any] = {
            "n": replies,
            "seed": vllm_seed(request),
            "max_tokens": settings.max_new_tokens,
            "min_tokens": 0,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "top_k": settings.top_k,
            "min_p": settings.min_p,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "repetition_penalty": 1.0,
            "watermarking": False,
            "logit_bias": dict.fromkeys(map(str, self._biased), _BANNED) or None,
            "ignore_eos": True,  # so that these are the only stop tokens
            "stop_token_ids": sorted(self._stop_ids),
            "logprobs": settings.top_k if lists_choices else 0,
            "detokenize": False,
        }
        if settings.stop_strings:  # the reply is cut here all the same, so any that are left out only cost time
            sampling |= {"detokenize": True, "stop": list(settings.stop_strings[:_MAX_STOP_STRINGS])}
            sampling |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        return self.request(prompt, sampling)

    def request(self, prompt: Prompt, sampling: dict[str, Any]) -> dict[str, Any]:
        return {
            "token_ids": self._with_single_placeholders(prompt),
            "content_parts": [{"type": "image_url", "url": _data_url(image)} for image in prompt.images] or None,
            "sampling_params": sampling,
            "return_token_ids": True,
            "stream": False,
        }

    def turns(self, request: Request, sampling: dict[str, Any], reply: dict[str, Any]) -> tuple[Turn, ...]:
        prompt, seen = request.prompt, tuple(reply["prompt_token_ids"])
        if seen != prompt.ids:
            raise RunError(
                f"it made another prompt than the learner sees, of {len(seen)} tokens against {len(prompt.ids)}. "
                f"Serve the same model{self._image_advice()}."
            )
        choices = sorted(reply["choices"], key=lambda choice: choice["index"])
        if len(choices) != sampling["n"]:
            raise ValueError(f"{len(choices)} answers for {sampling['n']}")
        turns = (self._turn(prompt, sampling, choice) for choice in choices)
        return tuple(cut_at_stop_string(turn, request.sampling.stop_strings, self._spell) for turn in turns)

    def _turn(self, prompt: Prompt, sampling: dict[str, Any], choice: dict[str, Any]) -> Turn:
        ids, entries = tuple(choice["token_ids"]), choice["logprobs"]["content"]
        logprobs, has_stopped = tuple(float(entry["logprob"]) for entry in entries), ids[-1] in self._stop_ids
        if min(logprobs) <= FLOOR:
            raise DivergedError("its logits are no longer finite. Lower optimizer.lr, and go back to a checkpoint.")
        if len(self._biased) < len(self._banned) and not set(ids).isdisjoint(self._banned):
            raise RunError(
                "it drew an id that the tokenizer lacks, of which it can ban only 1,024. Sample without vllm."
            )
        met_string = not has_stopped and choice["finish_reason"] == "stop" and "stop" in sampling
        if not (has_stopped or met_string) and len(ids) < sampling["max_tokens"]:
            needed = len(prompt.ids) + sampling["max_tokens"]
            raise RunError(f"it cut an answer short, at {len(ids)} tokens. Give it --max-model-len {needed} or more.")
        kept = (
            {entry["token_id"], *(one["token_id"] for one in entry["top_logprobs"] if one["logprob"] > FLOOR)}
            for entry in entries
        )
        counts = tuple(map(len, kept)) if sampling["logprobs"] else None
        return Turn(prompt, ids, logprobs, "stop" if has_stopped else "stop_string" if met_string else "length", counts)

    def _with_single_placeholders(self, prompt: Prompt) -> list[int]:
        """The server expands each again, and its reply shows whether it did so as we do."""
        ids, at = list(prompt.ids), 0
        for image in prompt.images:
            assert self._images is not None
            footprint = self._footprint_ids(self._images, image)
            starts = (start for start in range(at, len(ids)) if ids[start] == footprint[0])
            at = next((start for start in starts if tuple(ids[start : start + len(footprint)]) == footprint), -1)
            if at < 0:
                raise RunError("This model's image tokens merge with the text around them. Sample without vllm.")
            ids[at : at + len(footprint)] = [self._images.image_id]
            at += 1
        return ids

    @staticmethod
    def _footprint_ids(reader: ImageReader, image: ImageRef) -> TokenIds:
        return tuple(reader.processor.tokenizer.encode(reader.footprint(image).text, add_special_tokens=False))

    def _image_advice(self) -> str:
        if self._images is None:
            return ""
        return f", with --mm-processor-kwargs '{json.dumps(self._images.size_settings())}'"


def _data_url(image: ImageRef) -> str:
    """As the learner sees it: upright, in RGB, and without loss."""
    encoded = io.BytesIO()
    image.open().save(encoded, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"
