"""Claiming jobs, starting them in slots, and storing their outcomes."""
