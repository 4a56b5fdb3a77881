from tests.client.conftest import virtual_network  # noqa: F401
