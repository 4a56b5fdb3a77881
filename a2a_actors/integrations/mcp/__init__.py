"""Serves agents as tools to MCP hosts. Only `server` and `content` need the `mcp` package."""
