import re

import httpx


async def test_the_printed_link_lets_in_and_nothing_else_does(spawn, dsn, node):
    handle = await node.schedule("mail", reference=4711)
    process = spawn("bikesched", "ui", "--port", 0, "--dsn", dsn)
    link = re.search(r"(http://127.0.0.1:\d+/)\?token=(\S+)", await process.wait_for_output("Ctrl-C", 60))
    async with httpx.AsyncClient(trust_env=False, timeout=30, follow_redirects=True) as browser:
        assert (await browser.get(link[1])).status_code in (401, 403)
        assert (await browser.get(link[0])).status_code == 200
        assert str(handle.id) in (await browser.get(link[1] + "jobs")).text
    process.interrupt()
    assert await process.wait(60) == 0
    assert process.output.count(link[2]) == 1 and "Traceback" not in process.output
