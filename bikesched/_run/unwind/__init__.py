"""Undoing a job that has failed for good or been cancelled, and the leftovers of one that is to succeed."""

from bikesched._run.unwind.run import UndoableRun

__all__ = ["UndoableRun"]
