"""What happens when Django starts."""

from __future__ import annotations

from django.apps import AppConfig
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate, pre_migrate


class BikeschedConfig(AppConfig):
    name = "bikesched.contrib.django"
    label = "bikesched"

    def ready(self) -> None:
        from bikesched.contrib.django import _discovery, _orm, _tables, _transactions

        pre_migrate.connect(_tables.create_or_upgrade, self)
        post_migrate.connect(_tables.empty_after_test, self)
        connection_created.connect(_tables.disconnect_before_drop)
        connection_created.connect(_orm.track)
        connection_created.connect(_transactions.remember_connections)
        _transactions.remember_connections()  # an earlier app may have connected
        _discovery.discover()
