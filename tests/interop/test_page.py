"""The page, in real Chromium."""

import pytest
from playwright.async_api import async_playwright, expect

from rollbook.watchers.serve import Access
from tests.rig.programs import chromium
from tests.rig.records import card, gone, lifecycle, mark, name, worker, workers, write
from tests.rig.serving import served

pytestmark = pytest.mark.interop

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"


@pytest.fixture
async def browser():
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        launched = await playwright.chromium.launch(
            executable_path=chromium(), args=["--disable-gpu", "--disable-quic"]
        )
        yield launched
        await launched.close()


async def test_it_changes_live_and_shows_markup_as_text(cluster, etcd, browser):
    page, requested, errors = await browser.new_page(http_credentials={"username": "", "password": "t" * 16}), [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    async with served(cluster.endpoints, access=Access(read_token="t" * 16)) as serving:
        await page.goto(f"http://{serving.http}/")
        await expect(page.locator("#status")).to_have_text("live")
        await write(etcd, worker(1, model=MARKUP, taints=[MARKUP]) | worker(2))
        await expect(page.locator("#models")).to_contain_text(MARKUP)
        await write(etcd, mark(2, cordoned=True, reason=MARKUP) | card(1, adapter="sql"))
        await expect(page.locator("#excluded")).to_contain_text(MARKUP)
        await expect(page.locator("#changes")).to_contain_text("adapters: sql")
        await expect(page.locator("#models")).to_contain_text("no worker is routable")
        await write(etcd, worker(3) | lifecycle(3, group={"name": "g", "rank": 0, "size": 2}))
        await expect(page.locator("#groups")).to_contain_text("1 of 2: rank 1 is missing")
        assert await page.locator("main img, main b").count() == 0 and await page.title() == "rollbook"

        await expect(page.locator("#banner")).to_be_hidden()
        cluster.kill()
        await expect(page.locator("#banner")).to_contain_text("stale")
        await expect(page.locator("#workers")).to_contain_text(name(1))
    await expect(page.locator("#banner")).to_contain_text("last known view")
    assert errors == [] and all(url.startswith(f"http://{serving.http}/") for url in requested)


async def test_ten_thousand_workers_draw_one_page_of_rows_and_filter(cluster, etcd, browser):
    await write(etcd, workers(range(1, 10_001)))
    page = await browser.new_page()
    async with served(cluster.endpoints) as serving:
        await page.goto(f"http://{serving.http}/")
        await expect(page.locator("#workers h2")).to_contain_text("10,000")
        await expect(page.locator("#workers tbody tr")).to_have_count(100)
        await page.get_by_role("button").click()
        await expect(page.locator("#workers tbody tr")).to_have_count(600)
        await write(etcd, card(9999, taints=["Canary"]) | gone(worker(1)))
        await page.get_by_label("Filter").fill("canary llama")
        await expect(page.locator("#workers h2")).to_contain_text("1 of 9,999")
        await expect(page.locator("#workers tbody")).to_contain_text(name(9999))


async def test_a_page_from_another_origin_cannot_read(cluster, browser):
    page = await browser.new_page()
    async with served(cluster.endpoints) as ours, served(cluster.endpoints) as other:
        await page.route("**/blank", lambda route: route.fulfill(body="<p>", content_type="text/html"))
        outcomes = []
        for origin in (ours, other):
            await page.goto(f"http://{origin.http}/blank")
            outcomes.append(
                await page.evaluate(f"fetch('http://{ours.http}/feeds/snapshot').then(r => r.status, () => 'refused')")
            )
        assert outcomes == [200, "refused"]
