import asyncio
import re
from pathlib import Path

from pydantic import BaseModel, SecretStr

from bikesched import Encrypted

CANARY = "canary-4111"
OLD, NEW = Encrypted.generate_key(), Encrypted.generate_key()
[OLD_ID], [NEW_ID] = Encrypted(OLD).key_ids, Encrypted(NEW).key_ids


class Login(BaseModel):
    user: str
    password: SecretStr


async def dump_of(db, dsn):
    """All the rows of the database, as pg_dump writes them."""
    program = Path(await db.fetchval("SELECT setting FROM pg_config WHERE name = 'BINDIR'")) / "pg_dump"
    process = await asyncio.create_subprocess_exec(program, "--data-only", dsn, stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    assert process.returncode == 0
    return output.decode()


def tables_with(text, dump):
    """The tables that have the text in some row, without their prefix."""
    tables = re.findall(r"^COPY \S*bikesched_(\w+) (.*?)^\\\.$", dump, re.MULTILINE | re.DOTALL)
    return {name for name, rows in tables if text in rows}
