import pytest


@pytest.fixture
def sqlite_path(tmp_path):
    return tmp_path / "tasks.db"


@pytest.fixture
def sqlite_url(sqlite_path):
    return f"sqlite:///{sqlite_path}"


@pytest.fixture(params=["sqlite", "postgres"])
def sql_url(request):
    return request.getfixturevalue(f"{request.param}_url")
