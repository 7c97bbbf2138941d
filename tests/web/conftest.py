import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from bikesched.web import Access, admin_app
from tests.web.browsers import browser, chromium, firefox, open_page, page, serve  # noqa: F401 (fixtures)


async def anybody(request):
    return Access("ada", operate=True)


class Client(httpx.AsyncClient):
    async def submit(self, path, **fields):
        """Send a form as the UI's own pages would."""
        if "bikesched_csrf" not in self.cookies:
            await self.get("nodes")
        return await self.post(path, data={"csrf": self.cookies["bikesched_csrf"], **fields})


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
