"""Paired comparison: a sealed base, the processes that run it, and its turns with the change."""
