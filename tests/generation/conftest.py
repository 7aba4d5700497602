from tests.hub.conftest import pool  # noqa: F401
