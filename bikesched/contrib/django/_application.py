"""What the commands load. A worker's processes start here, before Django has been set up."""

import django
from django.apps import apps

if not apps.ready:
    django.setup()

from bikesched.contrib.django._instance import bikesched

__all__ = ["bikesched"]
