"""One task that makes one ORM query. procrastinate has no backend for django.tasks, and goes through its own API."""

from django.conf import settings
from django.contrib.contenttypes.models import ContentType
from django.tasks import task


def look_up(number: int, text: str) -> None:
    ContentType.objects.get(id=1)


if settings.SYSTEM == "procrastinate":
    from procrastinate.contrib.django import app

    enqueue = app.task(name="look_up")(look_up).defer
else:
    look_up = task(look_up)
    enqueue = look_up.enqueue
