"""The page with 10,000 workers, in Chromium"""

from itertools import count

from playwright.async_api import async_playwright

from tests.rig.processes import rollbook
from tests.rig.programs import chromium

from .fleets import fleet, stocked
from .report import milliseconds, show


async def run():
    async with stocked(fleet(10_000)) as (cluster, _), async_playwright() as playwright:
        with rollbook("serve", "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0", etcd=cluster.endpoints) as server:
            url, words = await server.says("HTTP on"), count(100)
            browser = await playwright.chromium.launch(executable_path=chromium())
            page = await browser.new_page()

            async def load():
                await page.goto(url)
                await page.wait_for_function("() => document.querySelector('#workers td')")

            async def narrow():
                await page.fill("#filter", f"{next(words):x}")
                await page.evaluate("() => new Promise(requestAnimationFrame)")

            show("Load, to the first rows", await milliseconds(load), "ms")
            show("Type a filter, to the next frame", await milliseconds(narrow), "ms")
            await browser.close()
