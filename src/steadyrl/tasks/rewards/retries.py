"""Finds the samples that make a reward fail, by calling it again on parts of the batch."""

from collections.abc import Callable, Iterator, Sequence

from steadyrl.tasks.rewards.records import Failure, Score

Retry = Callable[[Sequence[int]], list[Score] | Failure]

# If the first parts all fail, the rest are taken to fail too, since each try may cost a whole deadline.
PATIENCE = 3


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
        if isinstance(result := retry(part), Failure):
            yield part, result, True
            if (failed := failed + 1) == number == PATIENCE:
                yield from ((rest, result, False) for rest in parts[number:])
                return
