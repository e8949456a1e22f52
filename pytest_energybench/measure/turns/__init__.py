"""Measures several pieces of work in turns, so that heat and drift touch them all alike."""
