"""Undoing a job that has failed for good or been cancelled."""

from bikesched._run.unwind.run import Unwinding

__all__ = ["Unwinding"]
