import pytest


@pytest.fixture
def database_url(request, tmp_path):
    """Gives the URL of an empty database of one kind."""

    def make(kind):
        if kind == "postgres":
            return request.getfixturevalue("postgres").new_database()
        return "sqlite://" if kind == "sqlite-memory" else f"sqlite:///{tmp_path}/store.db"

    return make
