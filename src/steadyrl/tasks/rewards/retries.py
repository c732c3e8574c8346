"""Calls a reward again after a failure, and if that lasts, finds the samples that cause it."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from steadyrl.tasks.rewards.records import Failure, Scores

Retry = Callable[[Sequence[int]], Scores | Failure]  # takes the numbers of the samples to score

FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.5, 60.0
# If the first parts all fail, the rest are taken to fail too, since each try may cost a whole deadline.
PATIENCE = 3


def wait_seconds(retries_done: int, asked_seconds: float = 0.0) -> float:
    """Doubles each time. `asked_seconds` is what a server's Retry-After says."""
    return min(LONGEST_WAIT_SECONDS, max(asked_seconds, FIRST_WAIT_SECONDS * 2.0**retries_done))


def retry_after_seconds(source: Any) -> float:
    """From an HTTP response, or from the error that urllib, httpx, requests or a client built on them raises."""
    try:
        return float(getattr(source, "response", source).headers["retry-after"])
    except (AttributeError, LookupError, TypeError, ValueError):
        return 0.0


def failures_in(result: Scores | Failure) -> dict[int | None, Failure]:
    """By sample, or under None if the whole call has failed."""
    if isinstance(result, Failure):
        return {None: result}
    return {index: one for index, one in enumerate(result) if isinstance(one, Failure)}


def with_retries(result: Scores | Failure, retry: Retry, samples: int, retries: int) -> Scores | Failure:
    """Only what has failed is scored again. A call that hangs is repeated once at most, since it costs a deadline."""
    for done in range(retries):
        failed = {index: one for index, one in failures_in(result).items() if one.may_pass}
        if not failed or (done and any(one.timed_out for one in failed.values())):
            break
        if any(one.is_worth_a_wait for one in failed.values()):
            time.sleep(wait_seconds(done, max(one.retry_after_seconds for one in failed.values())))
        if isinstance(result, Failure):
            result = retry(range(samples))
            continue
        indices = [index for index in failed if index is not None]
        again = retry(indices)
        if isinstance(again, Failure):
            break
        renewed = dict(zip(indices, again, strict=True))
        result = [renewed.get(index, one) for index, one in enumerate(result)]
    return result


def samples_at_fault(retry: Retry, groups: Sequence[range]) -> Iterator[tuple[int, Failure]]:
    """Group by group, then sample by sample. Scores from a part are never used: a reward may compare its samples."""
    for group, failure, tried in _failing(retry, groups):
        if tried and len(group) > 1:
            singles = [range(index, index + 1) for index in group]
            yield from ((single[0], its_failure) for single, its_failure, _ in _failing(retry, singles))
        else:
            yield from ((index, failure) for index in group)


def _failing(retry: Retry, parts: Sequence[range]) -> Iterator[tuple[range, Failure, bool]]:
    """Each part that fails, how, and whether it was really tried."""
    failed = 0
    for number, part in enumerate(parts, start=1):
        failure = next(iter(failures_in(retry(part)).values()), None)
        if failure:
            yield part, failure, True
            failed += 1
            if failed == number == PATIENCE:
                yield from ((rest, failure, False) for rest in parts[number:])
                return
