from itertools import combinations_with_replacement, pairwise

from hypothesis import given
from hypothesis import strategies as st

from steadyrl.backends.distributed.balance import balance
from steadyrl.core.episodes import Prompt, Turn
from steadyrl.model.merged_sequence import MergedSequence

GROUPS = st.lists(st.tuples(st.integers(1, 30), st.lists(st.integers(1, 30), min_size=1, max_size=3)), max_size=4)


def sequence(prompt, tokens):
    return MergedSequence((Turn(prompt, (0,) * tokens, (0.0,) * tokens, "stop"),))


def tokens(share):
    return sum(len(prompt.ids) for prompt in {one.prompt for one in share}) + sum(one.sampled_tokens for one in share)


@given(GROUPS, st.integers(1, 4))
def test_no_other_cut_has_a_smaller_largest_share(groups, ranks):
    loads = [sequence(Prompt("", (at,) * size), own) for at, (size, owns) in enumerate(groups) for own in owns]
    shares = balance(loads, ranks)
    assert len(shares) == ranks
    assert [at for share in shares for at in share] == list(range(len(loads)))
    best = min(
        max(tokens(loads[start:stop]) for start, stop in pairwise([0, *cuts, len(loads)]))
        for cuts in combinations_with_replacement(range(len(loads) + 1), ranks - 1)
    )
    assert max(tokens(loads[share.start : share.stop]) for share in shares) == best
