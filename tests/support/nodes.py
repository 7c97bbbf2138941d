"""Fixtures that need the engine."""
