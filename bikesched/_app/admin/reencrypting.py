"""`admin.reencrypt()`: passes over all stored values, until one finds nothing under an old key."""

from __future__ import annotations

import asyncio
from functools import partial

from bikesched._base.errors import UsageError
from bikesched._codec.reencryption import Rewriter
from bikesched._model.reencryption import Reencryption
from bikesched._node.node import Node
from bikesched._store.reencryption import (
    Replacement,
    StoredField,
    ValueColumn,
    rewrite_values,
    value_columns,
    values_to_rewrite,
)

MOST_PASSES = 5
PAUSE = 0.1  # seconds between passes, in which short locks end


async def reencrypt(node: Node) -> Reencryption:
    """One pass is no proof, since a running job may copy an old value to a row that the pass has left behind."""
    codecs, rewritten = node.context.builder.codecs, 0
    if (keyring := codecs.keyring) is None:
        raise UsageError("reencrypt needs serializer=Encrypted(keys), with the new key first and the old ones after it")
    for number in range(MOST_PASSES):
        await asyncio.sleep(PAUSE if number else 0)
        rewriter, skipped = Rewriter(keyring, codecs.texts), 0
        for column in await node.store.run(value_columns):
            changed, unchanged = await _rewrite_column(node, column, keyring.header, rewriter)
            rewritten, skipped = rewritten + changed, skipped + unchanged
        # The SQL functions may store unencrypted values at any time, so only the first of those call for another pass.
        unproven = max(rewriter.old_values, skipped, 0 if number else rewritten)
        if not unproven:
            break
    return Reencryption(rewritten, unproven + rewriter.unreadable, tuple(sorted(rewriter.missing_keys)))


async def _rewrite_column(node: Node, column: ValueColumn, header: str, rewriter: Rewriter) -> tuple[int, int]:
    """Returns how many fields it rewrote, and how many it had to skip."""
    changed, tried, after, number = 0, 0, None, column["number"]
    while rows := await node.store.run(partial(values_to_rewrite, column=number, header=header, after=after)):
        after = rows[-1]["key"]
        # In a thread, since a batch of large values would hold up the node's jobs.
        if replacements := await asyncio.to_thread(_replacements, column, rows, rewriter):
            changed += await node.store.run(partial(rewrite_values, column=number, replacements=replacements))
            tried += len(replacements)
    return changed, tried - changed


def _replacements(column: ValueColumn, rows: list[StoredField], rewriter: Rewriter) -> list[Replacement]:
    return [
        Replacement(row["key"], old, new)
        for row in rows
        if (old := row["stored"]) is not None
        and (new := rewriter.field(column["form"], old, row["context"] or ())) != old
    ]
