from tests.cli.conftest import cli, offline  # noqa: F401
