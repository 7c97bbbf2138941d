"""Every system keeps its connections, and logs only warnings."""

import os

from psycopg.conninfo import conninfo_to_dict

SYSTEM = os.environ["BENCH_SYSTEM"]
_APP, _BACKEND = {
    "bikesched": ("bikesched.contrib.django", "bikesched.contrib.django.Backend"),
    "django-tasks-db": ("django_tasks_db", "django_tasks_db.DatabaseBackend"),
    "procrastinate": ("procrastinate.contrib.django", "django.tasks.backends.dummy.DummyBackend"),
}[SYSTEM]
_OPTIONS = conninfo_to_dict(os.environ["BENCH_DSN"])

SECRET_KEY = "only a benchmark"
INSTALLED_APPS = ["django.contrib.contenttypes", _APP, "benchmarks.django_site"]
TASKS = {"default": {"BACKEND": _BACKEND}}
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _OPTIONS.pop("dbname"),
        "OPTIONS": _OPTIONS,
        "CONN_MAX_AGE": None,
    }
}
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "loggers": {name: {"level": "WARNING"} for name in ("bikesched", "django", "django_tasks_db", "procrastinate")},
}
