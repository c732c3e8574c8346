import pytest

from steadyrl.inference.vllm import server
from tests.support.tiny import model_folder
from tests.support.vllm import StandIn


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr(server, "FIRST_WAIT_SECONDS", 0.001)
    started = []

    def start(folder=None, **options):
        started.append(StandIn(folder or model_folder(), **options))
        return started[-1]

    yield start
    for one in started:
        one.close()
