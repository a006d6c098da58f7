"""The page with 10,000 workers, in Chromium"""

from itertools import count

from tests.rig.browser import browsing
from tests.rig.processes import rollbook

from .fleets import fleet, stocked
from .report import milliseconds, show


async def run():
    async with stocked(fleet(10_000)) as (cluster, _), browsing() as window:
        with rollbook("serve", "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0", etcd=cluster.endpoints) as server:
            url, words, page = await server.says("HTTP on"), count(100), await window.new_page()

            async def load():
                await page.goto(url)
                await page.wait_for_function("() => document.querySelector('#workers td')")

            async def narrow():
                await page.fill("#filter", word := f"{next(words):x}")
                await page.evaluate(_DRAWN, word)

            show("Load, to the first rows", await milliseconds(load, repeats=11), "ms")
            show("Type a filter, to the frame that shows its rows", await milliseconds(narrow, repeats=41), "ms")


# The filter's terms are drawn together with the rows that they leave.
_DRAWN = """async (word) => {
    do await new Promise(requestAnimationFrame);
    while (document.querySelector(".term")?.textContent !== word);
}"""
