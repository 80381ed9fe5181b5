import pytest

from tests.support.temporal import Site, Temporal


@pytest.fixture(scope="session")
def temporal():
    with Temporal() as server:
        yield server


@pytest.fixture(params=["in_process", pytest.param("temporal", marks=pytest.mark.heavy)])
async def site(request, tmp_path):
    server = request.getfixturevalue("temporal") if request.param == "temporal" else None
    async with Site(f"sqlite:///{tmp_path}/turns.db", server) as site:
        yield site
