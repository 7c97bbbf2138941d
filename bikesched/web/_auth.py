"""Authentication, and whether a user may make changes."""

from __future__ import annotations

import base64
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from hashlib import sha256

from starlette.requests import Request

from bikesched import InvalidArgument
from bikesched._base import arguments as check


@dataclass(frozen=True, slots=True)
class Access:
    """What an `auth` function returns for an authenticated user.

    Attributes:
        user: The name that a job's history shows for what they do.
        operate: Whether they may change anything. Otherwise their access is read-only.
    """

    user: str
    operate: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "user", check.key_of(self.user, "user"))
        check.flag(self.operate, "operate")


Auth = Callable[[Request], Awaitable[Access | None]]


def same_secret(given: str, expected: str) -> bool:
    """Compare in constant time. Hashing first also hides the secret's length."""
    return secrets.compare_digest(sha256(given.encode()).digest(), sha256(expected.encode()).digest())


class BasicAuth:
    """One user and password, which the browser asks for. It sends them in the clear, so serve this over HTTPS."""

    def __init__(self, user: str, password: str, *, operate: bool = True) -> None:
        self._access = Access(user, operate)
        if ":" in self._access.user:
            raise InvalidArgument("user must not contain a colon, which basic authentication cannot send")
        if not isinstance(password, str):
            raise check.wrong_type("password", "a str", password)
        if not password:
            raise InvalidArgument("password must not be empty")
        self._credentials = base64.b64encode(f"{user}:{password}".encode()).decode()

    async def __call__(self, request: Request) -> Access | None:
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        return (
            self._access if scheme.lower() == "basic" and same_secret(credentials.strip(), self._credentials) else None
        )


class TokenAuth:
    """Lets in whoever opens a link that ends in `?token=` and this object's `token`. A cookie then remembers them.

    Attributes:
        token: Random, and valid for as long as this object is in use.
    """

    def __init__(self, user: str = "operator", *, operate: bool = True) -> None:
        self.token = secrets.token_urlsafe(32)
        # Cookies ignore the port, so two UIs on one host need different names.
        self.cookie = f"bikesched_token_{secrets.token_hex(4)}"
        self._access = Access(user, operate)

    async def __call__(self, request: Request) -> Access | None:
        given = request.query_params.get("token", request.cookies.get(self.cookie, ""))
        return self._access if same_secret(given, self.token) else None
