"""`bikesched reencrypt`."""

import typer

from bikesched._base.wording import plural
from bikesched._cli.output import AsJson, plain, print_result, say
from bikesched._cli.target import Target


async def reencrypt(target: Target, as_json: AsJson = False) -> None:
    """Encrypt all stored values with the first key of --app, so that the others can go. Exits 1 if any are left."""
    async with target.client() as bikesched:
        result = await bikesched.admin.reencrypt()
    rest = "Nothing needs an older key." if result.done else f"Keep the old keys: {result.left:,} left."
    print_result(
        as_json, {**plain(result), "done": result.done}, f"Rewrote {plural(result.rewritten, 'value')}. {rest}"
    )
    if result.done:
        return
    if result.missing_keys:
        say(f"Add the keys with these ids: {', '.join(result.missing_keys)}.", "yellow", stderr=True)
    else:
        advice = "They are locked or unreadable, or a process still encrypts with an old key. Run this again later."
        say(advice, "yellow", stderr=True)
    raise typer.Exit(1)
