"""`bikesched migrate`."""

from typing import Annotated

import typer

from bikesched import InvalidArgument, SchemaError
from bikesched._app.internal import node_of, schema_script, schema_version, settings_of
from bikesched._cli.failures import ExitCode
from bikesched._cli.output import AsJson, print_result
from bikesched._cli.target import Target


async def migrate(
    target: Target,
    sql: Annotated[bool, typer.Option("--sql", help="Print the SQL for an empty schema. Needs no database.")] = False,
    upgrade: Annotated[bool, typer.Option("--upgrade", help="With --sql: for a schema of any version.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Change nothing; exit with 1 unless up to date.")] = False,
    as_json: AsJson = False,
) -> None:
    """Create or upgrade the tables."""
    if sql:
        if check or as_json:
            raise InvalidArgument("--sql goes with --schema, --app and --upgrade only")
        print(schema_script(target.schema if target.app is None else settings_of(target.client()).schema, upgrade))
        return
    if upgrade:
        raise InvalidArgument("--upgrade goes with --sql. Without either, the tables are upgraded too")
    try:
        async with target.bikesched(work=False, migrate=not check) as bikesched:
            schema, version = node_of(bikesched).database.schema, schema_version()
    except SchemaError as error:
        if not check:
            raise
        print_result(as_json, {"up_to_date": False, "reason": str(error)}, f"Not up to date: {error}")
        raise typer.Exit(ExitCode.FAILED) from None
    facts = {"up_to_date": True, "schema": schema, "version": version}
    print_result(as_json, facts, f"The tables in schema {schema!r} are up to date, at version {version}.")
