"""The tools of MCP servers as plain functions, through the `mcp` library in its version 1 or 2."""

import base64
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from keyword import iskeyword
from typing import Any

from steadyrl.core.agent import McpServer
from steadyrl.core.errors import InputError, first_line
from steadyrl.tasks.agents.protocol import Observation
from steadyrl.tasks.agents.toolbox import Tool, ToolUnreachable

_MODELS_MISTAKES = (-32601, -32602)  # JSON-RPC's codes for an unknown method and for invalid parameters


class McpTools:
    def __init__(self, servers: Sequence[McpServer]) -> None:
        if servers and importlib.util.find_spec("mcp") is None:
            raise InputError("env.mcp needs the mcp library. Install it with `pip install 'steadyrl[mcp]'`.")
        self._connections = [_Connection(server) for server in servers]
        self.tools = [tool for connection in self._connections for tool in connection.list_tools()]

    def start_episode(self) -> None:
        for connection in self._connections:
            if connection.server.per_episode and connection.is_used:
                connection.close()
                connection.open()

    def close(self) -> None:
        for connection in self._connections:
            connection.close()


class _Connection:
    def __init__(self, server: McpServer) -> None:
        self.server = server
        self.open()

    def open(self) -> None:
        from anyio.from_thread import start_blocking_portal

        self.is_used = False
        with ExitStack() as opened:
            self._portal = opened.enter_context(start_blocking_portal())
            self._session = opened.enter_context(self._portal.wrap_async_context_manager(_session(self.server)))
            self._opened = opened.pop_all()

    def close(self) -> None:
        self._opened.close()

    def list_tools(self) -> list[Tool]:
        from mcp.types import PaginatedRequestParams

        tools: list[Tool] = []
        cursor = None
        while True:
            page = self._ask(self._session.list_tools, params=PaginatedRequestParams(cursor=cursor))
            tools += map(self._as_function, page["tools"])
            cursor = page.get("nextCursor")
            if not cursor:
                return tools

    def _ask(self, method: Any, **arguments: Any) -> dict[str, Any]:
        """The reply under the protocol's own names, which the library's two versions spell differently."""
        return dict(self._portal.call(partial(method, **arguments)).model_dump(by_alias=True, exclude_none=True))

    def _as_function(self, listed: Mapping[str, Any]) -> Tool:
        name, schema = listed["name"], listed["inputSchema"]
        names = list(schema.get("properties", ()))

        def tool(*args: Any, **kwargs: Any) -> Any:
            return self._call(name, dict(zip(names[: len(args)], args, strict=True)) | kwargs)

        described = {"name": name, "description": listed.get("description", ""), "parameters": schema}
        tool.__name__, tool.__doc__ = name, described["description"]
        vars(tool)["json_schema"] = {"type": "function", "function": described}
        if all(one.isidentifier() and not iskeyword(one) for one in names):
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            vars(tool)["__signature__"] = inspect.Signature([inspect.Parameter(one, kind) for one in names])
        return tool

    def _call(self, name: str, arguments: Mapping[str, Any]) -> Any:
        self.is_used = True
        try:
            result = self._ask(self._session.call_tool, name=name, arguments=arguments)
        except Exception as error:
            if getattr(getattr(error, "error", None), "code", None) in _MODELS_MISTAKES:
                raise
            raise ToolUnreachable(f"the MCP server failed in {name}: {first_line(error)}") from None
        blocks = result["content"]
        texts = (block.get("text") or block.get("resource", {}).get("text") or block.get("uri") for block in blocks)
        text = "\n".join(map(str, filter(None, texts)))
        if result.get("isError"):
            raise ValueError(text)
        images = [base64.b64decode(block["data"]) for block in blocks if block["type"] == "image"]
        if not blocks and "structuredContent" in result:
            return json.dumps(result["structuredContent"], ensure_ascii=False)
        return Observation(text, images) if images else text


@asynccontextmanager
async def _session(server: McpServer) -> AsyncIterator[Any]:
    from mcp import ClientSession, StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

    missing = [name for name in server.variables if name not in os.environ]
    if missing:
        raise InputError(f"env.mcp passes on the variable {missing[0]}, which is not set. Set it.")
    transport: Any
    if server.url:
        transport = streamable_http_client(server.url)
    else:
        variables = {name: os.environ[name] for name in server.variables}
        # A virtual environment that was never activated has its Python on no PATH.
        command = sys.executable if server.command == "python" else str(server.command)
        parameters = StdioServerParameters(command=command, args=list(server.args), env=variables)
        transport = stdio_client(parameters, sys.__stderr__ or sys.stderr)
    async with transport as streams, ClientSession(*streams[:2]) as session:
        await session.initialize()
        yield session
