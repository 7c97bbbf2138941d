import re

import pytest

from bikesched import Bikesched, InvalidArgument
from bikesched.web import Access, BasicAuth, TokenAuth, admin_app


def paths(method):
    routes = admin_app(Bikesched(), auth=TokenAuth()).routes
    return [re.sub(r"{.*}", "cancel", route.path[1:]) for route in routes if method in getattr(route, "methods", ())]


def test_there_is_no_ui_without_auth():
    with pytest.raises(TypeError, match="auth"):
        admin_app(Bikesched())
    with pytest.raises(InvalidArgument, match="auth"):
        admin_app(Bikesched(), auth=None)
    for password in ("", None):
        with pytest.raises(InvalidArgument, match="password"):
            BasicAuth("ops", password)
    with pytest.raises(InvalidArgument, match="operate"):
        Access("ada", operate="no")


async def test_basic_auth_closes_every_route(connect):
    client = connect(auth=BasicAuth("ops", "pässword"))
    for method in ("GET", "POST"):
        for path in paths(method):
            response = await client.request(method, path)
            assert (response.status_code, response.headers["www-authenticate"][:5]) == (401, "Basic"), path
    for header in (b"Basic", b"Basic \xff!", b"Bearer x"):
        assert (await client.get("", headers={"authorization": header})).status_code == 401
    assert (await client.get("", auth=("ops", "password"))).status_code == 401
    assert (await client.get("", auth=("ops", "pässword"))).status_code == 200


async def test_a_token_link_signs_in_and_leaves_the_address(connect):
    client = connect(auth=(auth := TokenAuth()))
    for query in ("", "?token=", "?token=wrong", "?token=%ff"):
        assert (await client.get(query)).status_code == 401
    response = await client.get(f"jobs?state=failed&token={auth.token}")
    assert (response.status_code, response.url) == (200, "http://ui.test/ops/jobs?state=failed")
    assert "HttpOnly" in response.history[0].headers["set-cookie"]
    assert (await client.get("nodes")).status_code == 200


async def test_an_auth_function_that_returns_something_else_lets_nobody_in(connect):
    async def sloppy(request):
        return True

    with pytest.raises(InvalidArgument, match="auth must return an Access or None"):
        await connect(auth=sloppy).get("")


async def test_a_viewer_is_offered_no_change_and_can_make_none(node, connect):
    async def viewer(request):
        return Access("bob")

    client, handle = connect(auth=viewer), await node.schedule("mail", delay=3600)
    await node.queue("default").pause()
    for path in ("", "jobs", f"jobs/{handle.id}", "queues", "name?name=mail"):
        response = await client.get(path)
        assert response.status_code == 200
        assert 'method="post"' not in response.text and "confirm/" not in response.text
    for path in paths("POST"):
        assert (await client.submit(f"{path}?id={handle.id}", name="mail")).status_code == 403
    assert (await handle.info()).state == "scheduled"


async def test_a_change_needs_a_post_with_the_token_from_this_site(node, client):
    handle = await node.schedule("mail")
    cancel = f"jobs/cancel?id={handle.id}"
    assert (await client.post(cancel, data={"csrf": ""})).status_code == 403
    await client.get(cancel)
    token = {"csrf": client.cookies["bikesched_csrf"]}
    for path in paths("POST"):
        assert (await client.post(path)).status_code == 403
    for form, headers in [
        ({"csrf": "0" * 64}, {}),
        (token, {"origin": "http://other.test"}),
        (token, {"origin": "null"}),
        (token, {"sec-fetch-site": "same-site"}),
    ]:
        assert (await client.post(cancel, data=form, headers=headers)).status_code == 403
    assert (await handle.info()).state == "scheduled"
    await client.post(cancel, data=token, headers={"origin": "http://ui.test"})
    assert (await handle.info()).state == "cancelled"


async def test_bad_input_is_named_and_changes_nothing(node, client):
    await node.schedule("mail")
    for path, status, named in [
        ("jobs/4711", 400, "id must be a UUID"),
        ("jobs/00000000-0000-0000-0000-000000000000", 404, "does not exist"),
        ("jobs?state=broken", 400, "state must be one of"),
        ("jobs?after=2", 400, "after must be"),
        ("jobs?created_after=yesterday", 400, "created_after must be"),
        ("jobs?created_before=0001-01-01T00:00%2B10:00", 400, "created_before is out of range"),
        ("jobs?search=%00", 400, "search must not contain"),
        ("jobs?limit=1", 400, "is not a filter"),
        ("jobs?search=%20", 200, "mail"),
        ("events?after=x", 400, "after must be"),
        ("recurring?after=%00", 400, "after must not contain"),
        ("?span=week", 400, "span must be"),
        ("?rank=best", 400, "rank must be"),
        ("name", 400, "name is missing"),
        ("audit?job=x", 400, "job must be"),
        ("confirm/explode", 404, "action must be"),
        ("confirm/delete?parent=x", 400, "parent must be"),
        ("nowhere", 404, "no such page"),
    ]:
        response = await client.get(path)
        assert (response.status_code, named in response.text) == (status, True), path
        assert "default-src 'none'" in response.headers["content-security-policy"]
    for path, form, status, named in [
        ("jobs/delete?name=mail", {}, 400, "selection is missing"),
        ("jobs/delete?name=mail&stat=failed", {}, 400, "is not a filter"),
        ("jobs/delete?state=failed&state=scheduled", {}, 400, "state is given more than once"),
        ("schedule", {}, 400, "name is missing"),
        ("schedule", {"name": "mail", "payload": "{'to': 1}"}, 400, "payload must be JSON"),
        ("schedule", {"name": "mail", "payload": "[" * 10_000}, 400, "payload must be JSON"),
        ("schedule", {"name": "mail", "payload": "1" * 2**20}, 413, "larger than"),
        ("schedule", {"name": "mail", "priority": "high"}, 400, "priority must be"),
        ("publish", {"name": "paid", "key": "1", "payload": "{"}, 400, "payload must be JSON"),
        ("queues/pause", {"queue": "default", "duration": "-1"}, 400, "duration must be"),
        ("queues/pause", {"queue": "default", "until": "2001-01-01T00:00"}, 400, "must be in the future"),
        ("schedule", {"name": "mail", "delay": "soon"}, 400, "delay must be"),
        ("recurring/pause", {"id": "nothing"}, 404, "no recurring job"),
    ]:
        response = await client.submit(path, **form)
        assert (response.status_code, named in response.text) == (status, True), path
    assert (await client.post("schedule", content=b"name=%ff")).status_code == 400
    assert sum((await node.admin.counts()).values()) == 1


async def test_a_stopped_node_gives_a_message(node, client):
    await node.stop()
    response = await client.get("")
    assert (response.status_code, "not started" in response.text) == (503, True)
