import os

from django.contrib import admin
from django.db import transaction
from django.http import HttpResponse
from django.urls import path
from library.tasks import add_book

from bikesched.contrib.django import admin_urls, bikesched


@transaction.atomic
def order(request, title):
    add_book.enqueue(title)
    transaction.set_rollback(title == "refused")
    return HttpResponse(f"{os.getpid()} {bikesched.sync.health().ok}")


urlpatterns = [
    path("order/<title>", order),
    path("admin/jobs/", admin_urls()),
    path("admin/closed/", (admin_urls(access=lambda request: None)[0], "closed", "closed")),
    path("admin/", admin.site.urls),
]
