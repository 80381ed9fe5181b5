import uuid

import pytest

from tests.support.pgbouncer import PgBouncer


@pytest.fixture(scope="session")
def pooled_database(postgres):
    with PgBouncer(postgres) as pooler:
        yield pooler.new_database()


@pytest.fixture
def database_url(request, tmp_path):
    """Gives the URL of an empty database of one kind."""

    def make(kind):
        if kind == "postgres":
            return request.getfixturevalue("postgres").new_database()
        if kind == "pgbouncer":
            return f"{request.getfixturevalue('pooled_database')}?schema=Chat-{uuid.uuid4().hex}"
        return "sqlite://" if kind == "sqlite-memory" else f"sqlite:///{tmp_path}/store.db"

    return make
