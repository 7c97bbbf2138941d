"""A loaded value looks the same in every process, and array scalars are stored as what they stand for."""

import copy
import pickle
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy
import pytest
from pydantic import BaseModel

from bikesched import JsonSerializer, SerializationError
from bikesched._codec.serialization import Codecs

NAMES = {f"name-{n}" for n in range(12)}
Colour = Enum("Colour", "red green blue cyan magenta yellow")


class Team(BaseModel, frozen=True):
    members: frozenset[str]


class Pair(NamedTuple):
    tags: set[str]
    count: int


@dataclass(frozen=True)
class League:
    teams: set[Team]
    by_town: dict[str, list[Pair]]
    colours: set[Colour]
    mixed: set[str | int | None]


class Wrapping(JsonSerializer):
    """Any serializer of a user's own."""


def codec(annotation, serializer=None):
    return Codecs(serializer, 2**20).of(annotation)


def league():
    teams = {Team(members={f"{team}-{n}" for n in range(4)}) for team in "abcdef"}
    return League(teams, {"x": [Pair(NAMES, 1)]}, set(Colour), {"a", "b", "c", 1, None})


def print_what_a_handler_sees():
    for serializer in (None, Wrapping()):
        _, loaded = codec(League, serializer).round_trip(league(), "it")
        names = loaded.by_town["x"][0].tags
        print(loaded, list(enumerate(names)), [list(team.members) for team in loaded.teams])
        print(list(names - {"name-1"}), list({"z"} | names), list(names.union("pq")), list(copy.deepcopy(names)))
        print(names.pop(), names.pop())


async def test_sets_have_one_order_whatever_the_hash_seed(spawn):
    program = f"from {__name__} import *; print(list(NAMES)); print_what_a_handler_sees()"
    processes = [spawn("-c", program, env={"PYTHONHASHSEED": seed}) for seed in (1, 2)]
    assert [await process.wait(60) for process in processes] == [0, 0]
    (plain_1, loaded_1), (plain_2, loaded_2) = (process.output.split("\n", 1) for process in processes)
    assert plain_1 != plain_2
    assert loaded_1 == loaded_2


def test_a_loaded_set_is_a_set_and_can_be_stored_again():
    _, loaded = codec(League).round_trip(league(), "it")
    assert loaded == league() == pickle.loads(pickle.dumps(loaded)) == codec(League).round_trip(loaded, "it")[1]
    assert isinstance(loaded.teams, set) and isinstance(next(iter(loaded.teams)).members, frozenset)


def test_a_set_of_numbers_keeps_the_order_that_jobs_in_flight_have_seen():
    assert list(codec(set[int]).load("[1000, 7, 64]", "it")) == list(set([1000, 7, 64])) != [7, 64, 1000]  # noqa: C405


@dataclass
class Verdict:
    fraud: bool
    score: float
    count: int


@pytest.mark.parametrize(
    ("annotation", "sent", "arrived"),
    [
        (bool, numpy.True_, True),
        (int, numpy.int64(3), 3),
        (float, numpy.float32(0.5), 0.5),
        (list[bool], [numpy.False_], [False]),
        (bool | None, numpy.True_, True),
        (Verdict, Verdict(numpy.True_, numpy.float32(0.5), numpy.int64(2)), Verdict(True, 0.5, 2)),
    ],
)
def test_numpy_scalars_are_stored_as_their_declared_type(annotation, sent, arrived):
    assert repr(codec(annotation).round_trip(sent, "it")[1]) == repr(arrived)


def test_a_refusal_tells_classes_of_one_name_apart():
    with pytest.raises(SerializationError, match=r"of type numpy\.bool and would arrive as int"):
        codec(int).dump(numpy.True_, "it")
    with pytest.raises(SerializationError, match=r"of type numpy\.int64 and would arrive as bool"):
        codec(bool).dump(numpy.int64(1), "it")
