"""Calls a reward function in the way that its signature asks for: TRL's, EasyR1's, verl's, or one sample at a time."""

import copy
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from steadyrl.core.errors import InputError, did_you_mean
from steadyrl.core.text import counted, excerpt
from steadyrl.tasks.awaiting import on_shared_loop
from steadyrl.tasks.cells import structured
from steadyrl.tasks.rewards.builtin import BUILT_IN
from steadyrl.tasks.rewards.records import Call, Failure, Needs, RewardInput, Score, Scores
from steadyrl.tasks.rewards.retries import retry_after_seconds
from steadyrl.tasks.user_code import describe_exception

MAX_REWARD = 1e30  # beyond this, float32 has no room left for a gradient

# Waiting does not mend these, unless they tell of a server. A missing key or bad JSON may come from one too.
_BUGS = (ArithmeticError, AssertionError, AttributeError, IndexError, NameError, SyntaxError, TypeError, ValueError)
_SERVER_TROUBLE = re.compile(
    r"\b(429|50[0-4])\b|rate.?limit|time.?d?.?out|overload|unavailable|JSONDecode", re.IGNORECASE
)

_VERL_TEXT = ("solution_str", "predict_str", "model_output")
_VERL_BATCH = {
    "data_sources": "data_source",
    "solution_strs": "solution_str",
    "ground_truths": "ground_truth",
    "extra_infos": "extra_info",
}
_SUPPLIED = {
    "trl": ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"),
    "single": ("prompt", "completion", "completion_ids", "truncated", "prefill", "message"),
    "verl": (*_VERL_TEXT, "data_source", "extra_info"),
    "verl-batch": ("solution_strs", "data_sources", "extra_infos"),
}


class RewardFunction:
    def __init__(self, function: Callable[..., Any], args: Mapping[str, Any], answer_column: str) -> None:
        self._function, self._args, self._answer_column = function, dict(args), answer_column
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._names = [p.name for p in named]
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        if not self._takes_any and (unknown := next((key for key in args if key not in self._names), None)):
            raise InputError(f"args.{unknown} is not one of its parameters. {did_you_mean(unknown, self._names)}")
        self.is_async = inspect.iscoroutinefunction(function)
        self._style = _style(function, self._names)
        self.needs = self._needs([p.name for p in named if p.default is p.empty and p.name not in args])

    def _needs(self, required: list[str]) -> Needs:
        truth = (self._answer_column, "reward_model", "ground_truth")
        whole_batch = self._style in ("trl", "easyr1", "verl-batch")
        if self._style.startswith("easyr1"):
            if len(required) > 1:
                raise InputError(f"it needs a value for {', '.join(required[1:])}. Give each under the reward's args.")
            return Needs((truth,), in_every_row=True, whole_batch=whole_batch, is_async=self.is_async)
        aliases: dict[str, tuple[str, ...]] = {"answer": (self._answer_column,)}
        if self._style.startswith("verl"):
            aliases = {"ground_truth": truth, "ground_truths": truth}
        columns = tuple(aliases.get(name, (name,)) for name in required if name not in _SUPPLIED[self._style])
        takes_environments = self._style == "trl" and (self._takes_any or "environments" in self._names)
        return Needs(columns, self._style != "trl", whole_batch, self.is_async, takes_environments)

    def __call__(self, call: Call) -> Scores | Failure:
        call = copy.deepcopy(call)  # a function may change what it is given
        extras: list[dict[str, Any]] = [{} for _ in call.samples]
        is_batched = self.needs.whole_batch
        try:
            results = self._call_once(call, extras) if is_batched else list(map(self._call_alone, call.samples))
            if results is None or isinstance(results, str | Mapping) or not hasattr(results, "__iter__"):
                return _wrong_shape(excerpt(results), call)
            results = list(results.tolist() if hasattr(results, "tolist") else results)
            results = on_shared_loop(results, return_exceptions=not is_batched)
        except (Exception, SystemExit) as error:
            return self._raised(error, call)
        if len(results) != len(call.samples):
            return _wrong_shape(counted(len(results), "value"), call)
        scores: Scores = []
        for index, (result, extra) in enumerate(zip(results, extras, strict=True)):
            score = self._raised(result, call) if isinstance(result, BaseException) else _score(result, extra)
            if score is None:
                score = Failure(f"returned {excerpt(result)}", "Return a finite number, or None to leave it out", index)
                if is_batched:
                    return score
            scores.append(score)
        return scores

    def _raised(self, error: BaseException, call: Call) -> Failure:
        what = f"raised {describe_exception(error)}"
        if self._style == "trl" and "string indices" in str(error) and isinstance(call.samples[0].prompt, str):
            fix = "It may expect messages, and a text prompt gives text completions. Set data.as_messages: true"
            return Failure(what, fix)
        fix, asked_seconds = "Mend it, or set on_error: skip for this reward", retry_after_seconds(error)
        is_a_bug = isinstance(error, _BUGS) and not _SERVER_TROUBLE.search(f"{type(error).__name__} {error}")
        return Failure(what, fix, may_pass=True, is_worth_a_wait=not is_a_bug, retry_after_seconds=asked_seconds)

    def _call_alone(self, sample: RewardInput) -> Any:
        """An exception is returned, so that the other samples keep their scores."""
        try:
            if self._style == "easyr1-single":
                return self._function(self._easyr1_input(sample), **self._args)
            return self._invoke((self._verl_arguments if self._style == "verl" else self._single_arguments)(sample))
        except (Exception, SystemExit) as error:
            return error

    def _call_once(self, call: Call, extras: list[dict[str, Any]]) -> Any:
        match self._style:
            case "easyr1":
                result = self._function([self._easyr1_input(sample) for sample in call.samples], **self._args)
            case "verl-batch":
                rows = [self._verl_arguments(sample) for sample in call.samples]
                result = self._invoke({many: [row[one] for row in rows] for many, one in _VERL_BATCH.items()})
            case _:
                result = self._invoke(self._trl_arguments(call, extras))
        return on_shared_loop([result])[0]

    def _invoke(self, offered: Mapping[str, Any]) -> Any:
        taken = {name: value for name, value in offered.items() if self._takes_any or name in self._names}
        return self._function(**(taken | self._args))

    def _columns(self, sample: RewardInput) -> dict[str, Any]:
        answer = {"answer": sample.columns[self._answer_column]} if self._answer_column in sample.columns else {}
        return dict(sample.columns) | answer

    def _ground_truth(self, sample: RewardInput) -> Any:
        nested = sample.columns.get("reward_model")
        nested = structured(nested) if isinstance(nested, str) else nested
        options = (
            nested.get("ground_truth") if isinstance(nested, Mapping) else None,
            sample.columns.get(self._answer_column),
            sample.columns.get("ground_truth"),
        )
        return next((option for option in options if option is not None), None)

    def _single_arguments(self, sample: RewardInput) -> dict[str, Any]:
        own: dict[str, Any] = {"prompt": sample.prompt, "completion": sample.completion, "truncated": sample.truncated}
        own["completion_ids"] = list(sample.completion_ids)
        if self._function in BUILT_IN.values():
            return self._columns(sample) | own | {"prefill": sample.prefill, "message": _message(sample)}
        return {"prefill": sample.prefill, "message": _message(sample)} | self._columns(sample) | own

    def _verl_arguments(self, sample: RewardInput) -> dict[str, Any]:
        text_name = next((name for name in _VERL_TEXT if name in self._names), _VERL_TEXT[0])
        return {name: value for name, value in sample.columns.items() if name in self._names} | {
            "data_source": sample.columns.get("data_source"),
            text_name: sample.completion,
            "ground_truth": self._ground_truth(sample),
            "extra_info": sample.columns.get("extra_info") or {},
        }

    def _easyr1_input(self, sample: RewardInput) -> dict[str, Any]:
        truth = self._ground_truth(sample)
        return {"response": sample.completion, "response_length": len(sample.completion_ids), "ground_truth": truth}

    def _trl_arguments(self, call: Call, extras: list[dict[str, Any]]) -> dict[str, Any]:
        def log_extra(name: str, values: Sequence[Any]) -> None:
            for extra, value in zip(extras, values, strict=False):
                extra[name] = value

        rows = [self._columns(sample) for sample in call.samples]
        columns = {name: [row[name] for row in rows] for name in rows[0] if name != "completion"}
        if self.needs.takes_environments and any(sample.environment for sample in call.samples):
            columns["environments"] = [sample.environment.open() for sample in call.samples]
        return columns | {
            "prompts": [sample.prompt for sample in call.samples],
            "completions": [one.completion if isinstance(one.prompt, str) else _messages(one) for one in call.samples],
            "completion_ids": [list(sample.completion_ids) for sample in call.samples],
            "trainer_state": SimpleNamespace(
                global_step=call.steps_done, max_steps=call.total_steps, epoch=call.epochs_done
            ),
            "log_extra": log_extra,
            "log_metric": lambda name, value: log_extra(name, [value] * len(extras)),
        }


def _message(sample: RewardInput) -> dict[str, Any]:
    return dict(sample.message or {"role": "assistant", "content": sample.completion})


def _messages(sample: RewardInput) -> list[dict[str, Any]]:
    return [dict(message) for message in sample.conversation] or [_message(sample)]


def _style(function: Callable[..., Any], names: list[str]) -> str:
    if not names or {"prompts", "completions"} & set(names):
        return "trl"
    if "solution_strs" in names:
        return "verl-batch"
    if set(_VERL_TEXT) & set(names):
        return "verl"
    if "completion" in names:
        return "single"
    declared = getattr(function, "__globals__", {}).get("REWARD_TYPE")
    if names[0] == "reward_input" or declared == "sequential":
        return "easyr1-single"
    if names[0] == "reward_inputs" or declared == "batch" or getattr(function, "__name__", "") == "compute_score":
        return "easyr1"
    return "trl"


def _wrong_shape(what: str, call: Call) -> Failure:
    completions = counted(len(call.samples), "completion")
    return Failure(f"returned {what} for {completions}", "Return a list with one value for each", None, False)


def _score(result: Any, extra: Mapping[str, Any]) -> Score | None:
    """None where the result is neither a usable number nor a way of saying "no score"."""
    if isinstance(result, Mapping):
        if (main := next((key for key in ("overall", "score") if key in result), None)) is None:
            return None
        result, extra = result[main], {**extra, **{key: value for key, value in result.items() if key != main}}
    value = math.nan if result is None else _number(result)
    if value is None or abs(value) > MAX_REWARD:
        return None
    numbers = {str(key): _number(item) for key, item in extra.items()}
    return Score(
        None if math.isnan(value) else value,
        parts={key: number for key, number in numbers.items() if number is not None and abs(number) <= MAX_REWARD},
        notes={str(key): str(item) for key, item in extra.items() if numbers[str(key)] is None},
    )


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
