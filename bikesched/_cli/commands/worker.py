"""`bikesched worker`."""

import os
from typing import Annotated

import typer

from bikesched import InvalidArgument
from bikesched._cli.target import Application, module_and_attribute
from bikesched._cli.workers.logs import configure_logging
from bikesched._cli.workers.node import NodeOptions, run_node
from bikesched._cli.workers.reloading import run_with_reload
from bikesched._cli.workers.supervisor import Supervisor


def worker(
    application: Application,
    options: NodeOptions,
    processes: Annotated[int, typer.Option(min=1, max=1024, help="Run this many nodes, a process each.")] = 1,
    reload: Annotated[bool, typer.Option("--reload", help="Restart when a Python file here changes.")] = False,
    health_port: Annotated[int | None, typer.Option(min=0, max=65535, help="Answer HTTP probes on this port.")] = None,
    health_host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address for probes.")] = "127.0.0.1",
) -> None:
    """Run an application's handlers.

    A process that dies or stalls is replaced.
    SIGTERM or Ctrl-C lets running handlers finish and hands back the rest. A second Ctrl-C exits at once.
    """
    module_and_attribute(application)  # a misspelt one is refused before any process starts
    address = None if health_port is None else (health_host, health_port)
    if os.name != "posix":
        if processes > 1 or reload:
            raise InvalidArgument("--processes and --reload need Linux or macOS")
        run_node(application, options, address)
        return
    configure_logging(options.log_level)
    supervisor = Supervisor(application, vars(options), processes, address)
    if reload:
        run_with_reload(supervisor, options.log_level)
    elif code := supervisor.run():
        raise typer.Exit(code)
