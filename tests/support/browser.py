"""The system's Chromium, driven by Playwright."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@asynccontextmanager
async def chromium():
    program = shutil.which("chromium")
    assert program, "chromium is not on PATH. Install Debian's chromium."
    async with async_playwright() as playwright:
        options = {"executable_path": program, "args": [*OFFLINE, "--disable-gpu", "--no-first-run"]}
        async with await playwright.chromium.launch(**options) as browser:
            yield browser
