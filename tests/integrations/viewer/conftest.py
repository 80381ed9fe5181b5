"""A browser for each file of tests, and a way to open the page in it."""

from contextlib import asynccontextmanager

import pytest
import pytest_asyncio
from fastapi import FastAPI
from playwright.async_api import expect

from tests.support.browser import chromium
from tests.support.chat_server import serving
from tests.support.viewer_page import TOKEN
from toolaware.integrations.viewer import viewer_app


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    expect.set_options(timeout=20_000)
    async with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Open a pipeline's viewer, or an app. A script error, a breach of the policy or a request that is
    neither to the app nor to `elsewhere` fails."""

    @asynccontextmanager
    async def visit(app, path=f"/#token={TOKEN}", elsewhere=None, **options):
        app = app if isinstance(app, FastAPI) else viewer_app(app, token=TOKEN)
        async with (
            serving(app, "") as client,
            await browser.new_context(base_url=str(client.base_url), **options) as context,
        ):
            page, faults, requests = await context.new_page(), [], []
            page.on("pageerror", lambda error: faults.append(error))
            page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
            page.on("request", lambda request: requests.append(request.url))
            await page.goto(path)
            yield page
            assert faults == []
            assert [
                url
                for url in requests
                if not url.startswith((str(client.base_url), f"blob:{client.base_url}", elsewhere or "none:"))
                or "token" in url.partition("#")[0]
            ] == []

    return visit
