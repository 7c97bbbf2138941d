"""The web UI: an ASGI app to mount in yours, as a thin layer over `bikesched.admin`."""

from bikesched import MissingExtra

try:
    from bikesched.web._app import admin_app
    from bikesched.web._auth import Access, Auth, BasicAuth, TokenAuth
except ModuleNotFoundError as error:
    raise MissingExtra("The web UI", "web") from error

__all__ = ["Access", "Auth", "BasicAuth", "TokenAuth", "admin_app"]
