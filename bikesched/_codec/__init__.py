"""Turning payloads and results into stored text and back."""
