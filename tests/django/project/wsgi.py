import os

from django.core.wsgi import get_wsgi_application

from bikesched.contrib import django as integration

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
application = get_wsgi_application()
integration.bikesched.sync.publish("server", "loaded")  # with --preload, bikesched is connected before the fork
