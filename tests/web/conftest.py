import html
import re

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from bikesched.web import Access, admin_app
from tests.support.waiting import until
from tests.web.browsers import browser, chromium, firefox, open_page, page, serve  # noqa: F401 (fixtures)


async def anybody(request):
    return Access("ada", operate=True)


class Client(httpx.AsyncClient):
    async def submit(self, path, **fields):
        """Send a form as the UI's own pages would."""
        if "bikesched_csrf" not in self.cookies:
            await self.get("nodes")
        return await self.post(path, data={"csrf": self.cookies["bikesched_csrf"], **fields})

    async def agree(self, question, **fields):
        """Send the first form of a page that changes something, with its hidden fields."""
        address, form = re.search(r'method="post" action="(.*?)"(.*?)</form>', question.text, re.DOTALL).groups()
        hidden = {
            name: html.unescape(value) for name, value in re.findall(r'"hidden" name="(\w+)" value="(.*?)"', form)
        }
        return await self.post(self.base_url.join(html.unescape(address)), data=hidden | fields)

    async def confirm(self, path, **fields):
        return await self.agree(await self.get(path), **fields)

    async def follow(self, response, label):
        """Open the first link whose text starts with `label`."""
        found = re.search(rf'href="([^"]*)"[^>]*>\s*{re.escape(label)}', response.text)
        assert found, f"no link {label!r} in: {text_of(response)}"
        return (await self.get(self.base_url.join(html.unescape(found[1])))).raise_for_status()


async def handles(node, name, function=None, **options):
    """Add a handler, and wait until the node has announced it."""

    async def nothing(job):
        pass

    async def announced():
        return name in (await node.admin.known()).names

    node.handler(name, **options)(function or nothing)
    await until(announced)


def links(response):
    return [html.unescape(link) for link in re.findall(r'(?:href|src)="([^"#]+)"', response.text)]


def text_of(response):
    """What a reader sees."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.text)).split())


@pytest.fixture
def site(node):
    """Makes an app that has the UI under a prefix."""

    def make(auth=anybody, prefix="/ops", **options):
        return Starlette(routes=[Mount(prefix, admin_app(node, auth=auth, **options))])

    return make


@pytest.fixture
def connect(site):
    def make(prefix="/ops", **options):
        transport = httpx.ASGITransport(site(prefix=prefix, **options))
        return Client(transport=transport, base_url=f"http://ui.test{prefix}/", follow_redirects=True)

    return make


@pytest.fixture
def client(connect):
    return connect()
