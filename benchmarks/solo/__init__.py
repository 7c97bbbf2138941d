"""Measurements of bikesched alone: unusual inputs, large tables, and each of its interfaces.

Run them with `python -m benchmarks.solo`. Each has a process and a database of its own.
"""
