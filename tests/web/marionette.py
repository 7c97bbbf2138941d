"""A small client of Marionette, Firefox's own remote control. Playwright drives only its patched Firefox."""

import asyncio
import json
from contextlib import asynccontextmanager

from tests.support.waiting import until

# Any free port, and no host but the test's own, which is given by its address.
PREFERENCES = """
user_pref("marionette.port", 0);
user_pref("network.dns.disabled", true);
user_pref("network.proxy.type", 0);
user_pref("fission.autostart", false);
user_pref("dom.ipc.processPrelaunch.enabled", false);
"""


class Marionette:
    def __init__(self, reader, writer):
        self._reader, self._writer = reader, writer

    @classmethod
    @asynccontextmanager
    async def connect(cls, port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            session = cls(reader, writer)
            await session._receive()  # the greeting
            await session._call("NewSession", timeouts={"implicit": 40_000})
            yield session
        finally:
            writer.close()

    async def goto(self, url):
        await self._call("Navigate", url=url)

    async def click(self, label):
        """Click the first link, button or summary whose text starts with `label`."""
        path = f"//*[self::a or self::button or self::summary][starts-with(normalize-space(), '{label}')]"
        await self._call("ElementClick", id=await self._find("xpath", path))

    async def type(self, selector, text):
        await self._call("ElementSendKeys", id=await self._find("css selector", selector), text=text)

    async def evaluate(self, expression):
        answer = await self._call("ExecuteScript", script=f"return {expression}", args=[])
        return answer and answer["value"]

    async def shows(self, text):
        async def shown():
            return text in (await self.evaluate("document.body?.innerText") or "")

        try:
            await until(shown, timeout=40)
        except AssertionError as error:
            error.add_note(str(await self.evaluate("[location.pathname, document.hidden, document.body?.innerText]")))
            raise

    async def _find(self, using, value):
        [element] = (await self._call("FindElement", using=using, value=value))["value"].values()
        return element

    async def _call(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._writer.write(b"%d:%b" % (len(message), message))
        _, _, error, result = await self._receive()
        if error and "Document was unloaded" not in error["message"]:  # a script met a page that was being left
            raise AssertionError(f"{command} {parameters}: {error['message']}")
        return result

    async def _receive(self):
        length = int((await self._reader.readuntil(b":"))[:-1])
        return json.loads(await self._reader.readexactly(length))
