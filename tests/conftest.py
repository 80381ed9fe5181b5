import gc
import logging
import os

import pytest

from tests.support.postgres import Postgres
from tests.support.servers import Redis
from toolaware.service import interruptions

NEED_FRAMEWORKS = ("test_pydantic_ai.py", "test_openai_agents.py", "test_langchain.py", "test_recipes.py")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collection imports lives to the end, and a full garbage collection that walks it takes a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def no_pipelines_from_earlier_tests():
    """A yes waits for each pipeline of the process that owes its store a mark, even one left on a store that hangs."""
    interruptions._BEHIND.clear()


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TOOL_AWARE_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def redis():
    with Redis() as server:
        yield server


@pytest.fixture(autouse=True)
def uvicorn_logs_reach_caplog():
    """A server that an earlier test started in this process has set these loggers up its own way."""
    for name in ("uvicorn", "uvicorn.error"):
        logger = logging.getLogger(name)
        logger.propagate, logger.handlers = True, []
        logger.setLevel(logging.NOTSET)


def pytest_ignore_collect(collection_path, config):
    """The frameworks take seconds to import, and .ci/lowest has none. All tests in these modules are heavy."""
    if config.option.markexpr == "not heavy" and collection_path.name in NEED_FRAMEWORKS:
        return True
    return None
