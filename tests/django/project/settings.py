"""A project for the tests. libpq's variables say where its database is, and CHANGES is code that changes it."""

import os

from bikesched import Cron, Retry

SECRET_KEY = "for tests only"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "urls"
STATIC_URL = "static/"
INSTALLED_APPS = [
    *(f"django.contrib.{app}" for app in ("admin", "auth", "contenttypes", "messages", "sessions")),
    "bikesched.contrib.django",
    "library",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
SILENCED_SYSTEM_CHECKS = ["admin.E402", "admin.E404", "admin.W411"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": os.environ["PGDATABASE"],
        "CONN_MAX_AGE": None,
        "OPTIONS": {"application_name": "django"},
    }
}
DATABASES["twin"] = DATABASES["default"] | {"TEST": {"MIRROR": "default"}}
BIKESCHED = {"SCHEMA": "jobs"}
TASKS = {
    "default": {
        "BACKEND": "bikesched.contrib.django.Backend",
        "QUEUES": ["default", "mail"],
        "OPTIONS": {
            "tasks": {
                "library.tasks.flaky": {"retry": Retry(attempts=3, delay=60, factor=1, jitter=0)},
                "library.tasks.in_turn": {"concurrency": 1},
                "library.tasks.for_reader": {"group": "library.tasks.reader_of", "group_concurrency": 1},
                "library.tasks.process_id": {"process": True},
                "library.tasks.nightly": {"recurrence": Cron("0 3 * * *")},
            }
        },
    },
    "patient": {"BACKEND": "bikesched.contrib.django.Backend", "OPTIONS": {"RETRY": Retry(attempts=2, delay=1)}},
}

exec(os.environ.get("CHANGES", ""))
