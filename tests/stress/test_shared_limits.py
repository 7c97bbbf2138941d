"""The checks of shared limits fail when a promise is broken."""

from tests.stress.ledger import Entry
from tests.stress.shared_limits import overspent_windows, overtaken_steps


def spent(job, cost, asked_at, called_at):
    return Entry(1, called_at, job, [str(cost), str(asked_at)])


def test_a_window_is_overspent_only_by_grants_that_are_surely_in_it():
    assert list(overspent_windows([spent("a", 20, 0, 0.01), spent("b", 1, 0.2, 0.21)]))
    assert not list(overspent_windows([spent("a", 20, 0, 0.2), spent("b", 1, 0.1, 0.3)]))


def test_a_costly_step_is_overtaken_only_by_one_that_came_later():
    calls, jobs = [spent("costly", 20, 5, 5), spent("cheap", 1, 3, 3)], {"costly": {"run": 2}}
    ends = {("costly", 1): Entry(1, 2, "costly", [])}
    for came, overtaken in [(3, True), (1, False)]:
        begins = {("cheap", 1): Entry(1, came, "cheap", [])}
        assert bool(list(overtaken_steps(calls, jobs, begins, ends))) == overtaken
