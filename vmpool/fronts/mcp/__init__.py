"""Serves MCP, over stdio and over streamable HTTP."""
