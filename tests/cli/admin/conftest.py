from tests.stores.conftest import sql_url, sqlite_path, sqlite_url  # noqa: F401
