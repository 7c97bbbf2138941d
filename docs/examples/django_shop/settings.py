"""A shop on Django. Its database is the one that PGHOST, PGDATABASE and libpq's other variables name.

python manage.py migrate
python manage.py bikesched worker
python manage.py runserver
"""

import os

from bikesched import Cron, Retry

SECRET_KEY = "only an example"
DEBUG = True
ROOT_URLCONF = "shop.urls"
STATIC_URL = "static/"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "bikesched.contrib.django",
    "shop",
]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": os.environ.get("PGDATABASE", "shop"),
        "CONN_MAX_AGE": 600,
    }
}
TASKS = {
    "default": {
        "BACKEND": "bikesched.contrib.django.Backend",
        "OPTIONS": {
            "retry": Retry(attempts=5),
            "tasks": {
                "shop.tasks.send_receipt": {"group": lambda order_id, email: email, "group_concurrency": 1},
                "shop.tasks.make_thumbnail": {"process": True, "run_timeout": 30},
                "shop.tasks.forget_declined_orders": {"recurrence": Cron("0 3 * * *")},
            },
        },
    }
}

MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
_PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {"context_processors": _PROCESSORS},
    }
]
