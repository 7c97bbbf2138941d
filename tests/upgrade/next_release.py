"""A made-up release that follows this one, with every kind of change that an upgrade may have to make.

As a program, it upgrades a schema to that release: python -m tests.upgrade.next_release FOLDER DSN SCHEMA
"""

import asyncio
import logging
import re
import shutil
import sys
from pathlib import Path

from bikesched import Bikesched
from bikesched._store import release

THIS = release.release().version
NEXT = THIS + 1

COLUMN = "ALTER TABLE bikesched_jobs ADD COLUMN IF NOT EXISTS shard integer;\n"
TABLE = "CREATE TABLE IF NOT EXISTS bikesched_shards (shard integer PRIMARY KEY);\n"
INDEX = "CREATE INDEX bikesched_jobs_shards ON bikesched_jobs (shard, created_at) WHERE shard IS NOT NULL;\n"
FILL = """
WITH batch AS (
    SELECT id FROM bikesched_jobs WHERE id > coalesce($1::text, repeat('0', 32))::uuid ORDER BY id LIMIT 2000
), filled AS (
    UPDATE bikesched_jobs j SET shard = hashtext(j.id::text) & 63
    WHERE j.id = ANY (ARRAY(TABLE batch)) AND j.shard IS NULL AND j.ended_at IS NULL
)
SELECT id::text FROM batch ORDER BY batch.id DESC LIMIT 1
"""


def write(folder, oldest_client=THIS):
    """Copy this release's SQL to `folder`, and make the changes there."""
    shutil.copytree(Path(release.__file__).with_name("sql"), folder)
    (folder / "version.toml").write_text(f"version = {NEXT}\noldest_client = {oldest_client}\n")
    (migration := folder / "migrations" / f"{NEXT:04}_shards").mkdir()
    (migration / "01_shards.sql").write_text(COLUMN + TABLE)
    (migration / "02_fill.batches.sql").write_text(FILL)
    (migration / "03_find.index.sql").write_text(INDEX)
    with (folder / "tables" / "version.sql").open("a") as tables:
        tables.write(COLUMN + TABLE.replace(" IF NOT EXISTS", "") + INDEX)
    # Every node calls these two all the time. Each gets one more argument and one more result column.
    for name in ("bikesched_finish", "bikesched_heartbeat"):
        definition = re.compile(rf"(CREATE OR REPLACE FUNCTION {name}\(.*?)(\) LANGUAGE)", re.DOTALL)
        [file] = [file for file in (folder / "functions").iterdir() if definition.search(file.read_text())]
        changed = rf"DROP FUNCTION IF EXISTS {name};\n\1, OUT shards integer, only_shard integer DEFAULT NULL\2"
        file.write_text(definition.sub(changed, file.read_text()))
    return folder


def become(folder):
    """From now on this process is of the release whose SQL is in `folder`."""
    release.SQL = Path(folder)
    release.release.cache_clear()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    folder, dsn, schema = sys.argv[1:]
    become(folder)
    asyncio.run(Bikesched(dsn, schema=schema).migrate())
