"""Real Chromium."""

from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from .programs import chromium


@asynccontextmanager
async def browsing(**options):
    """A window of a laptop's size, whose pages must not throw."""
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        async with await playwright.chromium.launch(executable_path=chromium(), args=flags) as browser:
            window, errors = await browser.new_context(viewport={"width": 1280, "height": 720}, **options), []
            window.on("weberror", lambda thrown: errors.append(thrown.error))
            yield window
            assert errors == []
