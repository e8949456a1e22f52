"""The hooks of a paired run: in the user's own pytest, which leads, and in the processes that follow it."""
