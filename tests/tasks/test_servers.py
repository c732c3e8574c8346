"""MCP and OpenEnv, against real servers on this machine."""

from pathlib import Path

import psutil
import pytest

from steadyrl import InputError
from tests.rollout.test_native_tools import NO_REWARD, call
from tests.support.envs import stage
from tests.support.servers import serving

pytestmark = pytest.mark.slow
MCP_SERVER = '''
import os, sys
try:
    from mcp.server.mcpserver import Image, MCPServer
except ImportError:
    from mcp.server.fastmcp import FastMCP as MCPServer, Image
server, notes = MCPServer("notes", log_level="CRITICAL"), []

@server.tool()
def note(text: str) -> str:
    """Keeps a note."""
    notes.append(os.environ.get("PREFIX", "") + text)
    return ",".join(notes)

@server.tool()
def die() -> str:
    os._exit(1)

if sys.argv[1:]:
    import uvicorn
    uvicorn.run(server.streamable_http_app(), host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
server.run()
'''


def observations(episode):
    return [exchange.observation for exchange in episode.play.exchanges]


def test_a_command_is_started_for_each_episode_and_ends_with_the_run(monkeypatch):
    monkeypatch.setenv("PREFIX", "my ")
    Path("server.py").write_text(MCP_SERVER)
    before = set(psutil.Process().children(recursive=True))
    server = {"command": "python", "args": ["server.py"], "variables": ["PREFIX"], "per_episode": True}
    with stage({"mcp": server, "workers": 1}, template="qwen3", rewards=NO_REWARD) as on:
        for episode in on.play(call("note", text="a"), call("note", text="b"), call("note"), "done", group_size=2):
            first, second, error, _ = observations(episode)
            assert (first, second) == ("my a", "my a,my b") and error.startswith("{'error'")
            assert "Keeps a note." in episode.turns[0].prompt.text
        assert on.play(call("die"))[0].outcome == "env_failed"
        assert observations(on.play(call("note", text="c"), "done")[0])[0] == "my c"
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_url_in_the_text_format():
    Path("server.py").write_text(MCP_SERVER)
    with (
        serving("server.py") as url,
        stage({"mcp": {"url": f"{url}/mcp"}, "tool_format": "text"}, rewards=NO_REWARD) as on,
    ):
        (episode,) = on.play('note("a")', "done")
        assert observations(episode)[0] == "Result: a" and "note(text): Keeps a note." in episode.turns[0].prompt.text


def test_a_server_that_does_not_start_is_named():
    with (
        pytest.raises(InputError, match="no-such-server"),
        stage({"mcp": {"command": "no-such-server"}}, rewards=NO_REWARD),
    ):
        pass


def test_openenv_keeps_an_episodes_state_and_pays_its_rewards():
    with (
        serving(Path(__file__).parents[2] / "examples/guess/server.py") as url,
        stage({"name": f"openenv:{url}", "on_unparseable": "continue"}, {"prompt": "Guess.", "seed": 1}) as on,
    ):
        (episode,) = on.play("8", "many", '{"number": 1}', "3")  # random.Random(1).randint(1, 8) is 3
        assert observations(episode) == ["Lower.", "That reply held no valid action.", "Higher.", "Right."]
        assert episode.reward == pytest.approx(0.8) and on.setup.plan.env_workers == 1
