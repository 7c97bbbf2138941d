"""Starting the harmful application, under `bikesched worker` or as a program of its own."""

import json
import re

APP = "tests.neighbours.harmful_app"


def supervised(spawn, dsn, *options, hold_start="", **settings):
    environment = _environment(dsn, settings) | {"HOLD_START": str(hold_start)}
    return spawn("bikesched", "worker", f"{APP}:bikesched", *options, env=environment)


def unsupervised(spawn, dsn, **settings):
    return spawn(APP, env=_environment(dsn, settings))


def pids_that_began(process, name):
    return [int(pid) for pid in re.findall(rf"{name} begins in (\d+)", process.output)]


def _environment(dsn, settings):
    return {"BIKESCHED_DSN": dsn, "SETTINGS": json.dumps(settings)}
