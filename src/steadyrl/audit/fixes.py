"""Finds the nearest values that work, by trying them on the framework's own model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from steadyrl.audit.configs.settings import Setting
from steadyrl.audit.frameworks.sheet import Problem, Sheet
from steadyrl.core.findings import Finding

NEIGHBOURS = 16  # beyond these, only round numbers and the divisors and multiples of other sizes are tried
Rerun = Callable[[Mapping[str, Setting]], Sheet]


def given_also(rerun: Rerun, fixed: Mapping[str, Setting]) -> Rerun:
    return lambda tried: rerun({**fixed, **tried})


def with_working_values(problem: Problem, sheet: Sheet, rerun: Rerun) -> Finding:
    """A value works if this problem goes and no error comes. Those that leave no error at all are preferred."""
    errors = {one.check for one in sheet.problems if one.finding.severity == "error"}
    for tolerated in dict.fromkeys((frozenset(), frozenset(errors - {problem.check}))):
        options = []
        for key in problem.adjust:
            if values := list(_nearest(key, problem, tolerated, sheet, rerun)):
                options.append(f"{key} to {' or '.join(map(str, values))}")
        if options:
            return replace(problem.finding, fix=f"Set {', or '.join(options)}.")
    pair = _two_changes(problem, sheet, rerun) if problem.finding.severity == "error" else None
    return replace(problem.finding, fix=f"Set {pair}.") if pair else problem.finding


def _two_changes(problem: Problem, sheet: Sheet, rerun: Rerun) -> str | None:
    """Where any value that mends this problem makes another, which a second key can mend."""
    for key in problem.adjust:
        for value in _nearest(key, problem, None, sheet, rerun):
            first = {key: Setting(value, sheet.input(key).origin)}
            then = rerun(first)
            follows = next(one for one in (*then.problems, problem) if one.finding.severity == "error")
            for other in (other for other in follows.adjust if other != key):
                if second := next(_nearest(other, follows, frozenset(), then, given_also(rerun, first)), None):
                    return f"{key} to {value} and {other} to {second}"
    return None


def _nearest(key: str, problem: Problem, tolerated: frozenset[str] | None, sheet: Sheet, rerun: Rerun) -> Iterator[int]:
    """The nearest below, then the nearest above. With `tolerated` None, any other error may come."""
    if (now := sheet.real(key).value) is None:
        return

    def works(value: int) -> bool:
        left = rerun({key: Setting(value, sheet.input(key).origin)}).problems
        errors = {one.check for one in left if one.finding.severity == "error"}
        return all(one.check != problem.check for one in left) and (tolerated is None or errors <= tolerated)

    splits_a_model = key.endswith(("parallel_size", "ulysses_size"))  # and so must divide its heads or layers
    candidates = {2**power for power in range(8)} if splits_a_model else _candidates(int(now), sheet)
    for side in (sorted((v for v in candidates if v < now), reverse=True), sorted(v for v in candidates if v > now)):
        if (found := next(filter(works, side), None)) is not None:
            yield found


def _candidates(now: int, sheet: Sheet) -> set[int]:
    read = (*(one.value for one in sheet.read.values()), *(figure.value for figure in sheet.figures.values()))
    sizes = {size for size in read if type(size) is int and 1 < size < 2**20}
    found = {*range(now - NEIGHBOURS, now + NEIGHBOURS + 1), *(2**power for power in range(15))}
    for size in sizes:
        found |= {(now // size + step) * size for step in range(-1, 3)}
        found |= {size // part for part in range(1, 9) if size % part == 0}
    return {value for value in found if 0 < value <= max(64 * now, 1024)}
