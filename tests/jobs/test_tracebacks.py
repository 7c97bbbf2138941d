"""A stored traceback is Python's own, although the text of its stacks is kept for the next failure."""

import traceback

from bikesched import ErrorInfo


def caught(fail, *arguments):
    try:
        fail(*arguments)
    except Exception as error:
        return error


def divide(a, b):
    return a / b + b / a


def recurse(depth):
    return recurse(depth - 1) if depth else divide(0, 1)


def chained(cause):
    try:
        divide(1, 0)
    except ZeroDivisionError:
        raise ValueError("outer") from cause


def in_context(message):
    try:
        {}[message]
    except KeyError as error:
        error.add_note(f"a note on {message}")
        raise ExceptionGroup(message, [caught(recurse, 9), caught(chained, error), ValueError()])  # noqa: B904


def in_a_file(name):
    exec(compile("1 / 0", name, "exec"))


def test_each_failure_has_its_own_places_and_texts():
    calls = [
        *((divide, 1, 0), (divide, 0, 1), (recurse, 2), (recurse, 50), (in_a_file, "one.py"), (in_a_file, "two.py")),
        *((chained, None), (chained, caught(recurse, 1)), (in_context, "first"), (in_context, "second")),
    ]
    for error in [caught(*call) for call in calls * 2]:
        assert ErrorInfo.of(error).traceback == "".join(traceback.format_exception(error))
