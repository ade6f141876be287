"""Runs Python cells. This is the one part that runs on the template's Python and not the agent's."""
