"""Job and event ids."""

import time
from uuid import UUID

import time_machine

from bikesched._model.ids import _Source


def test_an_id_is_a_uuid7_of_the_present_millisecond():
    before, made, after = time.time(), UUID(_Source().new_id()), time.time()
    assert made.version == 7
    assert int(before * 1000) <= made.int >> 80 <= after * 1000


def test_ids_ascend_while_the_clock_stands_still_or_goes_back():
    source = _Source()
    with time_machine.travel(2_000_000_000, tick=False) as clock:
        ids = [source.new_id() for _ in range(10_000)]
        clock.shift(-60)
        ids += [source.new_id() for _ in range(10_000)]
    assert ids == sorted(set(ids))
    assert {UUID(each).version for each in ids} == {7}
