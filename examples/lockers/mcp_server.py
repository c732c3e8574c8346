"""The same tool behind an MCP server."""

from tools import lookup

try:
    from mcp.server.mcpserver import MCPServer
except ImportError:  # version 1 of the library
    from mcp.server.fastmcp import FastMCP as MCPServer

server = MCPServer("lockers", log_level="WARNING")
server.tool()(lookup)
server.run()
