"""Which rank gets a request. The ranks are stand-ins that only record what they are sent."""

from dataclasses import replace
from types import SimpleNamespace

from steadyrl.backends.distributed.engine import DistributedCore
from steadyrl.core.episodes import Prompt, Turn
from steadyrl.inference.engine import StepResult
from tests.support.engines import group


class Ranks:
    def __init__(self, size):
        self.group, self.sent = SimpleNamespace(size=size), []

    def each(self, method, arguments, kind):
        self.sent = [list(added) for added, _ in arguments]
        reply = Turn(Prompt("", ()), (1,), (0.0,), "stop")
        return [StepResult(dict.fromkeys(added, reply), 0) for added, _ in arguments]


def requests(groups, size):
    return dict(enumerate(request for number in range(groups) for request in group(Prompt("", (number,)), size)))


def test_groups_stay_whole_where_they_can_and_are_cut_where_a_rank_would_idle():
    ranks = Ranks(2)
    DistributedCore(ranks, env_workers=0).step(requests(groups=4, size=2), ())
    assert ranks.sent == [[0, 1, 4, 5], [2, 3, 6, 7]]
    DistributedCore(ranks, env_workers=0).step(requests(groups=1, size=6), ())
    assert ranks.sent == [[0, 1, 2], [3, 4, 5]]


def test_an_episode_returns_to_the_rank_that_holds_its_transcript():
    ranks = Ranks(3)
    core = DistributedCore(ranks, env_workers=6)
    first = {number: replace(request, episode_id=number) for number, request in requests(1, 6).items()}
    finished = core.step(first, ()).finished
    homes = ranks.sent
    assert list(map(len, homes)) == [2, 2, 2] and finished[4].prompt == first[4].prompt
    core.step({number: replace(first[number], prompt=Prompt("", (0, 1))) for number in reversed(first)}, ())
    assert list(map(sorted, ranks.sent)) == homes
