"""What a run needs of a vLLM server: as flags to start one with, and as a check of one that is running."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from steadyrl.core.findings import Finding
from steadyrl.core.recipe import Recipe
from steadyrl.model.info import ModelInfo, find_file

TESTED_VERSIONS = (0, 32), (0, 35)
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_VALUE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}
_LEAST_CONTEXT_TOKENS, _EPISODE_CONTEXT_TOKENS = 1024, 32768


@dataclass(frozen=True)
class ServerNeeds:
    recipe: Recipe
    info: ModelInfo
    learner_dtype: str
    first_overlong: Callable[[int], str | None]  # the place of a task that, with its answer, is over that many tokens

    @property
    def dtype(self) -> str:
        return "float32" if self.learner_dtype == "float64" else self.learner_dtype

    @property
    def base_name(self) -> str:
        return str(self.recipe.model.name if self.info.loaded is None else self.info.loaded.name_or_path)

    @property
    def lora_rank(self) -> int:
        """The least that vLLM offers and that holds the adapter. 0 without one."""
        model = self.recipe.model
        if not model.uses_adapter:
            return 0
        saved = find_file(model.adapter, "adapter_config.json")
        config: dict[str, Any]
        if model.lora:
            config = {"r": model.lora.rank, **model.lora.options}
        else:
            config = json.loads(saved.read_bytes()) if saved else vars(self.info.loaded.active_peft_config)
        ranks = config.get("rank_pattern") or {}
        rank: int = max([config["r"], *ranks.values()])
        return next((size for size in _LORA_RANKS if size >= rank), rank)

    def context_tokens(self) -> int:
        """A power of two that holds every task. An episode's length is not known beforehand."""
        tokens = _EPISODE_CONTEXT_TOKENS if self.recipe.env else _LEAST_CONTEXT_TOKENS
        most = self.info.context_tokens or 2**30
        while tokens < most and self.first_overlong(tokens):
            tokens *= 2
        return min(tokens, most)

    def flags(self) -> list[str]:
        model = self.recipe.model
        flags = ["--dtype", self.dtype, "--logprobs-mode", "processed_logprobs", "--enable-scale-out"]
        flags += ["--generation-config", "vllm", "--max-logprobs", str(max(20, self.recipe.sampling.top_k))]
        flags += ["--trust-remote-code"] * model.trust_remote_code
        if self.lora_rank:
            flags += ["--enable-lora", "--max-lora-rank", str(max(8, self.lora_rank))]
            flags += ["--enable-tower-connector-lora"] * model.trains_tower
            flags += ["--revision", model.revision] if model.revision else []
        if self.info.images and model.vision and (model.vision.max_pixels or model.vision.min_pixels):
            flags += ["--mm-processor-kwargs", json.dumps(self.info.images.size_settings())]
        return flags

    def missing_flags(self, config: Mapping[str, Any], variables: Mapping[str, Any]) -> list[str]:
        model, lora, top_k, rank = (
            config["model_config"],
            config["lora_config"],
            self.recipe.sampling.top_k,
            self.lora_rank,
        )
        adapts_tower = rank and self.recipe.model.trains_tower  # else vLLM drops that part
        overlong = self.first_overlong(model["max_model_len"]) if self._has_less_context(model) else None
        needs = {
            "--logprobs-mode processed_logprobs": model["logprobs_mode"] != "processed_logprobs",
            f"--max-logprobs {top_k}": 0 <= model["max_logprobs"] < top_k,
            "--no-return-sampling-mask": model["return_sampling_mask"],  # which refuses greedy and unfiltered requests
            f"--dtype {self.dtype}, since its {dtype_of(model)} would round small updates away": not rank
            and self.is_narrower(dtype_of(model)),
            "--enable-lora": rank and not lora,
            f"--max-lora-rank {rank}": rank > (lora["max_lora_rank"] if lora else 16),
            "--enable-tower-connector-lora": adapts_tower and not (lora and lora["enable_tower_connector_lora"]),
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1": rank and not variables.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        }
        missing = [flag for flag, is_missing in needs.items() if is_missing]
        return missing + ([f"--max-model-len {self.context_tokens()}, for {overlong}"] if overlong else [])

    def doubts(self, url: str, version: str | None, config: Mapping[str, Any]) -> Iterator[Finding]:
        model, served = config["model_config"], config["model_config"].get("model")
        dtype, rows = dtype_of(model), most_rows(config)
        numbers = tuple(map(int, re.findall(r"\d+", version or "")[:2]))
        is_ours = self.recipe.vllm and self.recipe.vllm.launch
        is_same_model = not served or "steadyrl-" in served or _short(served) == _short(self.base_name)
        rules = [
            (
                numbers and not TESTED_VERSIONS[0] <= numbers <= TESTED_VERSIONS[1],
                f"is version {version}, and steadyrl is written for 0.32 to 0.35.",
                "If a request fails, install one of those.",
            ),
            (
                not (is_ours or is_same_model),
                f"serves {served}, and the recipe has {self.base_name}.",
                "Serve that model.",
            ),
            (
                dtype not in (None, self.dtype),
                f"computes in {dtype}, and the learner in {self.dtype}.",
                f"Give it --dtype {self.dtype}.",
            ),
            (
                model["quantization"],
                f"is quantised ({model['quantization']}), and the learner is not.",
                "Remove --quantization.",
            ),
            (
                rows is not None and rows < self.recipe.batch.group_size,
                f"runs only {rows} sequences at once, which is less than a group.",
                f"Give it --max-num-seqs {self.recipe.batch.group_size} or more.",
            ),
            (
                self.recipe.env and self._has_less_context(model) and not is_ours,
                f"takes {model['max_model_len']} tokens, and an episode that outgrows them stops the run.",
                "Raise --max-model-len, or keep episodes within it with data.max_prompt_tokens.",
            ),
        ]
        return (Finding("vllm-differs", "warning", f"vLLM at {url} {what}", fix) for holds, what, fix in rules if holds)

    def is_narrower(self, server_dtype: str | None) -> bool:
        return _VALUE_BYTES.get(str(server_dtype), 4) < _VALUE_BYTES[self.dtype]

    def _has_less_context(self, model: Mapping[str, Any]) -> bool:
        prompt_tokens = self.recipe.data.max_prompt_tokens
        new_tokens = max(self.recipe.sampling.max_new_tokens, self.recipe.eval_sampling.max_new_tokens)
        limits = (self.info.context_tokens, prompt_tokens and prompt_tokens + new_tokens)
        return bool(model["max_model_len"] < min(filter(None, limits), default=2**30))


def dtype_of(model_config: Mapping[str, Any]) -> str | None:
    return str(model_config["dtype"]).removeprefix("torch.") if "dtype" in model_config else None


def most_rows(config: Mapping[str, Any]) -> int | None:
    rows: int | None = (config.get("scheduler_config") or {}).get("max_num_seqs")
    return rows


def _short(name: str) -> str:
    """A hub name, its folder in the cache and a copy of it all hold the model's own name."""
    cached = re.search(r"models--[^/]*--([^/]+)", name)
    return (cached[1] if cached else PurePath(name).name).lower()
