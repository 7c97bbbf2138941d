"""Django finds `manage.py bikesched` here."""
