"""The web UI behind the staff login."""

import re
from urllib.parse import urlencode

import pytest
from asgiref.sync import async_to_sync
from django.test import AsyncClient, Client
from django.urls import reverse
from library import tasks

from bikesched.contrib.django import bikesched


@pytest.mark.parametrize("protocol", ["WSGI", "ASGI"])
def test_staff_look_and_superusers_operate(transactional_db, django_user_model, protocol):
    client = (Client if protocol == "WSGI" else AsyncClient)(enforce_csrf_checks=True)

    def request(method, path, **options):
        async def send():
            return await getattr(client, method)(path, **options)

        return getattr(client, method)(path, **options) if protocol == "WSGI" else async_to_sync(send)()

    def pause(**form):
        options = {"data": urlencode({"queue": "mail", **form}), "content_type": "application/x-www-form-urlencoded"}
        return request("post", "/admin/jobs/queues/pause", **options).status_code

    def log_in(name, **flags):
        client.force_login(django_user_model.objects.create_user(name, **flags))

    result = tasks.echo.enqueue("a secret")
    for _ in ("anonymous", "not staff"):
        for path in ("/admin/jobs/", f"/admin/jobs/jobs/{result.id}"):
            assert request("get", path).url == f"/admin/login/?next={path}"
        assert pause() == 302
        log_in(_)

    log_in("staff", is_staff=True)
    overview = request("get", reverse("bikesched:overview"))
    assert overview.status_code == 200 and "default-src 'none'" in overview["Content-Security-Policy"]
    assert request("get", re.search(r'href="(/admin/jobs/static/[^"]+css)', overview.text)[1]).status_code == 200
    page = request("get", f"/admin/jobs/jobs/{result.id}").text
    assert "library.tasks.echo" in page and "a secret" not in page
    assert "é🚲" in request("get", "/admin/jobs/jobs?" + urlencode({"reference": "é🚲"})).text
    token = client.cookies["bikesched_csrf"].value
    assert pause(csrf=token) == request("get", "/admin/closed/").status_code == 403

    log_in("root", is_staff=True, is_superuser=True)
    assert (pause(csrf="wrong"), pause(csrf=token)) == (403, 303)
    assert [entry.actor for entry in bikesched.sync.admin.audit()] == ["root"]
    assert "mail" in request("get", "/admin/jobs/nodes").text  # the notice, which travels in a cookie
