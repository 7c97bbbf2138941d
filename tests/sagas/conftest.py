from tests.sagas.provider import provider  # noqa: F401
