"""The page, in real Chromium."""

import json
import re
import time

import pytest
from playwright.async_api import expect

from rollbook.discovery._support.tasks import background
from rollbook.discovery.etcd import Settings
from rollbook.watchers import announce, drain, watch
from rollbook.watchers.serve import Access, serve
from tests.rig.browser import browsing
from tests.rig.processes import run
from tests.rig.records import card, gone, lifecycle, manifest, mark, name, registered, worker, workers, write
from tests.rig.serving import served
from tests.rig.waiting import live_with

pytestmark = pytest.mark.interop

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
DAY = 86400


@pytest.fixture
async def window():
    async with browsing() as opened:
        yield opened


@pytest.fixture
async def page(window):
    return await window.new_page()


@pytest.fixture
async def url(cluster):
    async with served(cluster.endpoints) as serving:
        yield f"http://{serving.http}/"


def row(page, section, text):
    return page.locator(f"#{section} :is(tbody tr, li)", has_text=text)


async def lists_workers(page, *numbers):
    await expect(page.locator(":is(#excluded, #workers) a.worker")).to_have_text([name(each) for each in numbers])


async def test_three_models_of_115_that_are_down_come_first_with_cause_link_and_age(etcd, page, url):
    fleet = {key: value for n in range(2000) for key, value in worker(n, model=f"model-{n % 115:03}").items()}
    for number in range(114, 2000, 115):
        fleet |= lifecycle(number, state="unhealthy", reason="CUDA out of memory", since=time.time() - 7300)
        fleet |= mark(number - 1, cordoned=True, reason="new weights", since=time.time() - 3.5 * DAY)
    await write(etcd, fleet)
    await page.goto(url)
    await write(etcd, gone(workers(range(112, 2000, 115))))
    await expect(page.locator("h1")).to_have_text("3 of 115 models are down")
    await expect(page).to_have_title("3 of 115 models are down · rollbook")
    causes = {"model-112": "its lease ended", "model-113": "new weights", "model-114": "CUDA out of memory"}
    for model, cause in causes.items():
        await expect(row(page, "problems", model)).to_be_in_viewport(ratio=1)
        await expect(row(page, "problems", model)).to_contain_text(re.compile(rf"down\s*for \d+ \w+.*{cause}"))
    await expect(row(page, "problems", "model-114")).to_contain_text("and 16 more")

    await row(page, "problems", "model-114").locator("a.worker").click()
    await expect(page.get_by_role("dialog")).to_contain_text("CUDA out of memory")
    await page.keyboard.press("Escape")
    await row(page, "problems", "model-113").locator("a.model").click()
    await expect(page.locator("#excluded h2")).to_contain_text("17 of 34")


async def test_a_click_on_a_worker_shows_all_about_it(etcd, page, url):
    await page.goto(url)
    await expect(page.locator("#status")).to_have_text("live")
    adapters = {key: value for n in range(200) for key, value in card(1, adapter=f"lora-{n:03}").items()}
    await write(etcd, workers([1, 2], total_kv_blocks=2**63 + 1) | lifecycle(1, labels={"rack": "r7"}) | adapters)
    await write(etcd, mark(2, cordoned=True, holds={"fan": {"by": "ops", "reason": "rattles", "since": time.time()}}))
    details = page.get_by_role("dialog")

    await row(page, "workers", name(1)).get_by_text("+196").click()
    for text in ("rack=r7", "joined", '"total_kv_blocks": 9223372036854775809', re.compile(r"ready\s*for \d+ s")):
        await expect(details).to_contain_text(text)
    await expect(details.locator(".many .chip")).to_have_text([f"lora-{n:03}" for n in range(200)])
    await details.get_by_role("button", name="Close").click()

    await row(page, "excluded", name(2)).locator(".pill").click()
    await expect(details.locator("h2")).to_have_text(name(2))
    await page.reload()
    for text in (
        "by ops",
        "hold fan: rattles",
        '"display_name": "llama"',
        re.compile(r"cordoned\s*for \d+ s"),
    ):
        await expect(details).to_contain_text(text)
    await write(etcd, gone(worker(2) | mark(2)))
    await expect(details).to_contain_text("It is not registered now")
    await page.go_back()
    await expect(details).to_be_hidden()


async def test_the_address_holds_the_filter(etcd, window, page, url):
    await write(etcd, worker(1) | worker(2, taints=["a b&c#d"]))
    await page.goto(url)
    await page.get_by_label("Filter").press_sequentially('taint="a b&c#d" LLAMA')
    await lists_workers(page, 2)
    await page.reload()
    await (shared := await window.new_page()).goto(page.url)
    for each in (page, shared):
        await expect(each.get_by_label("Filter")).to_have_value('taint="a b&c#d" LLAMA')
        await lists_workers(each, 2)


async def test_the_filter_takes_the_command_lines_selectors_beside_free_text(cluster, etcd, page, url):
    await write(
        etcd,
        worker(1, taints=["canary"]) | lifecycle(1, labels={"rack": "r1"})
        | worker(2, taints=["canary-2"]) | lifecycle(2, labels={"rack": "r10"})
        | worker(3, model="qwen", fields={"aliases": ["chat"]}, taints=["dynamo.topology/rack=r1"])
        | worker(4, model="phi", taints=["canary"]) | mark(4, cordoned=True, reason="can't boot"),
    )  # fmt: skip
    await page.goto(url)
    for conditions in ("taint=canary", "label=rack=r1", "model=chat", "avoid=canary topology=rack=r1"):
        listed = (await run("ls", "--json", *(f"--where={c}" for c in conditions.split()), etcd=cluster.endpoints)).json
        await page.get_by_label("Filter").fill(conditions)
        await expect(page.locator(".term")).to_have_text(conditions.split())
        await lists_workers(page, *(int(each["id"]) for each in listed["excluded"] + listed["workers"]))
    for text, numbers in {
        "rack=r1": [1, 3],
        "CHAT": [3],
        "taint=canary llama 9/1": [1],
        "r10": [2],
        "can't": [4],
    }.items():
        await page.get_by_label("Filter").fill(text)
        await lists_workers(page, *numbers)
    for text, numbers, models in ("ready", [1, 2, 3], ["llama", "qwen"]), ("not ready", [4], ["phi"]):
        await page.get_by_label("Filter").fill(text)
        await lists_workers(page, *numbers)
        await expect(page.locator("#models a.model")).to_have_text(models)
    await write(etcd, gone(worker(3)))
    await page.get_by_label("Filter").fill("qwen lease")
    await expect(page.locator("#events strong")).to_have_text(["alarm", "lost", "gap"])


async def test_a_narrowing_in_the_address_is_shown_and_leaves_readiness_whole(etcd, page, url):
    prefill = worker(1, "prod.prefill.generate", fields={"worker_type": "prefill", "needs": [["decode"]]})
    await write(etcd, prefill | worker(2, fields={"worker_type": "decode", "needs": [["prefill"]]}))
    await page.goto(f"{url}?role=decode&scope=prod")
    await expect(page.locator(".term")).to_have_text(["role=decode", "scope=prod"])
    await lists_workers(page, 2)
    await expect(row(page, "models", "llama").locator(".pill")).to_have_text("ready")
    await page.get_by_role("link", name="role=decode").click()
    await expect(page.locator("#workers tbody tr")).to_have_count(2)
    await page.get_by_role("link", name="Clear").click()
    await expect(page.get_by_label("Filter")).to_have_value("")


async def test_a_bad_address_and_a_changed_token_get_their_own_messages(cluster, etcd):
    def server(http, token):
        return serve(Settings.resolve(cluster.endpoints), "127.0.0.1:0", http, Access(read_token=token))

    await write(etcd, worker(1))
    async with browsing(http_credentials={"username": "", "password": "t" * 16}) as window:
        page = await window.new_page()
        async with server("127.0.0.1:0", "t" * 16) as serving:
            await page.goto(f"http://{serving.http}/?role=Decode")
            await expect(page.locator(".mistake")).to_contain_text("the role 'Decode' is not one of")
            await page.goto(f"http://{serving.http}/?utm_source=x")
            await lists_workers(page, 1)
            await expect(page.locator("#banner, #narrowing")).to_have_text([""])
        async with server(serving.http, "u" * 16):
            await expect(page.locator("#banner")).to_contain_text("no longer takes your token")
            async with page.expect_response(lambda response: response.request.is_navigation_request()) as reloaded:
                await page.get_by_role("button", name="Sign in").click()
            assert "Basic" in (await reloaded.value).headers["www-authenticate"]


OFF_SCREEN = """() => [...document.querySelectorAll("main :is(bdi, .pill, time), dialog[open] :is(bdi, .pill)")]
    .filter((each) => [...each.getClientRects()].some((box) => box.left < 0 || box.right > innerWidth))
    .map((each) => each.textContent)"""
LEFT_TO_RIGHT = """(within) => {
    const [letters, walk] = [[], document.createTreeWalker(within, NodeFilter.SHOW_TEXT)];
    while (walk.nextNode()) {
        for (const [at, letter] of [...walk.currentNode.data].entries()) {
            const range = new Range();
            range.setStart(walk.currentNode, at), range.setEnd(walk.currentNode, at + 1);
            letters.push([range.getBoundingClientRect().left, letter]);
        }
    }
    return letters.sort((a, b) => a[0] - b[0]).map((each) => each[1]).join("");
}"""


async def test_long_and_right_to_left_names_stay_whole_on_a_phone(etcd, page, url):
    long, hebrew = "m" * 110, "דגם"
    down = lifecycle(1, state="unhealthy", reason="r" * 200) | mark(4, cordoned=True, reason="a\u202ebc")
    fleet = workers([1, 2], model=long, taints=["t" * 100]) | workers([3, 4], model=f"{hebrew}-7b")
    await write(etcd, fleet | down | manifest(long, min_ready=2))
    await page.set_viewport_size({"width": 390, "height": 844})
    await page.goto(url)
    await expect(row(page, "problems", long)).to_be_in_viewport(ratio=1)
    await expect(row(page, "excluded", name(1))).to_contain_text(f"unhealthy{long}{'r' * 200}")
    assert await page.evaluate(OFF_SCREEN) == []
    assert await page.evaluate("document.documentElement.scrollWidth") == 390
    seen = await row(page, "models", hebrew).locator(".facts").evaluate(LEFT_TO_RIGHT)
    assert seen == f"7b-{hebrew[::-1]}prod"
    await expect(row(page, "excluded", name(4))).to_contain_text("a\\u202ebc")
    await row(page, "excluded", name(1)).locator("a.worker").click()
    await expect(page.get_by_role("dialog")).to_contain_text(long)
    assert await page.evaluate(OFF_SCREEN) == []


async def test_an_update_keeps_the_focus_a_selection_and_a_sideways_scroll(etcd, page, url):
    await write(etcd, workers([2, 3, 4]) | mark(3, cordoned=True, reason="fan") | mark(4, cordoned=True))
    await page.set_viewport_size({"width": 700, "height": 900})
    await page.goto(url)
    link, table = row(page, "excluded", name(4)).locator("a.worker"), page.locator("#excluded .scroll")
    await link.focus()
    await table.evaluate("(it) => it.scrollLeft = 40")
    await page.evaluate("(it) => getSelection().selectAllChildren(it)", await table.get_by_text("fan").element_handle())
    # A section appears above, a row is added, and the two rows swap.
    await write(etcd, gone(worker(2)) | worker(1) | lifecycle(1, state="paused") | lifecycle(4, state="unhealthy"))
    await lists_workers(page, 4, 1, 3)
    await expect(page.locator("#problems")).to_be_visible()
    await expect(link).to_be_focused()
    assert (await page.evaluate("String(getSelection())"), await table.evaluate("(it) => it.scrollLeft")) == ("fan", 40)


async def test_an_old_cordon_and_an_old_view_show_their_age(cluster, etcd):
    since = time.time() - 3.5 * DAY
    await write(etcd, workers([1, 2]) | mark(2, cordoned=True, since=since))
    async with browsing(locale="en-US", timezone_id="UTC") as window:
        page = await window.new_page()
        await page.clock.install(time=time.time() + 30 * DAY)  # The browser's own clock is wrong.
        async with served(cluster.endpoints) as serving:
            await page.goto(f"http://{serving.http}/")
            age = row(page, "excluded", name(2)).locator("time")
            await expect(age).to_have_text("3 d")
            await expect(age).to_have_attribute("title", re.compile(time.strftime("%b %-d, %Y", time.gmtime(since))))
            await expect(page.locator("#banner")).to_be_empty()
            cluster.kill()
            await expect(page.locator("#banner")).to_contain_text(re.compile(r"is stale: .* is \d+ s old"))
        await expect(page.locator("#banner")).to_contain_text("can't be reached")
        await page.clock.fast_forward("02:00:00")
        await expect(page.locator("#banner")).to_contain_text("The last known view is 2 h old")
        await lists_workers(page, 2, 1)
        async with served(cluster.endpoints) as unsynced:
            await page.goto(f"http://{unsynced.http}/")
            await expect(page.locator("#banner")).to_contain_text(re.compile("not synced.*nothing to show yet"))


async def test_seven_tabs_all_load_and_follow(etcd, window, url):
    tabs = [await window.new_page() for _ in range(7)]
    for tab in tabs:
        await tab.goto(url)
        await expect(tab.locator("#status")).to_have_text("live")
    await write(etcd, worker(1))
    for tab in tabs:
        await lists_workers(tab, 1)


async def test_frontends_manifests_and_a_running_drain(etcd, page, url):
    await write(etcd, manifest(min_ready=2, splits=[{"where": ["taint=canary"], "percent": 5}]) | manifest("parked"))
    async with registered(etcd, 1) as me, watch(etcd, "prod") as fleet, announce(fleet, "gateway") as router:
        await me.update(counts_requests=True)
        await page.goto(url)
        await expect(row(page, "manifests", "llama")).to_contain_text(re.compile("at least 2.*5% to taint=canary"))
        await expect(row(page, "problems", "llama")).to_contain_text("below its minimum: 1 of 2")
        await expect(row(page, "problems", "parked")).to_contain_text("no worker is registered")
        await expect(row(page, "frontends", "gateway")).to_contain_text("scope prod")
        async with background() as tasks:
            with router.request((await live_with(fleet, 1)).workers[me.name]):
                tasks.start_soon(lambda: drain(etcd, me.name, force=True))
                await expect(row(page, "drains", me.name)).to_contain_text(re.compile("gateway.*has a request there"))
                await me.update(in_flight=3)
            await expect(row(page, "drains", me.name).locator("td").nth(2)).to_have_text("3 requests in its engine")
            await me.update(in_flight=0)
            await expect(page.locator("#drains")).to_be_hidden()


async def test_a_frontend_that_holds_a_drain_up_is_a_problem(etcd, page, url):
    record = {"format": 1, "frontends": [{"id": "a", "kind": "pool", "name": "stuck", "host": "gw-1"}]}
    await write(etcd, {b"v1/frontends/prod/a": json.dumps(record).encode()} | workers([1, 2]))
    await write(etcd, mark(1, cordoned=True, since=time.time() - 150, drain_since=time.time() - 150))
    await page.goto(url)
    await expect(row(page, "problems", "pool stuck on gw-1")).to_contain_text(re.compile(r"lagging\s*for 2 min"))
    await expect(row(page, "drains", name(1))).to_contain_text("pool stuck on gw-1 (has not applied the change)")


async def test_markup_stays_text_and_nothing_comes_from_elsewhere(etcd, page, url):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    await page.goto(url)
    await expect(page.locator("#status")).to_have_text("live")
    await write(etcd, workers([1, 2], model=MARKUP, taints=[MARKUP]) | lifecycle(1, labels={MARKUP: MARKUP}))
    await write(etcd, mark(1, cordoned=True, reason=MARKUP) | manifest(MARKUP, min_ready=2))
    await write(etcd, worker(3) | lifecycle(3, group={"name": "g", "rank": 0, "size": 2}))
    await expect(page.locator("#groups")).to_contain_text("1 of 2: rank 1 is missing")
    await row(page, "problems", MARKUP).locator("a.model").click()
    await lists_workers(page, 1, 2)
    await row(page, "excluded", name(1)).click()
    for part in ("#problems", "#models", "#workers", "#excluded", "#events", "#manifests", "dialog"):
        await expect(page.locator(part)).to_contain_text(MARKUP)
    assert await page.locator("img, b").count() == 0 and all(each.startswith(url) for each in requested)


async def test_ten_thousand_workers_draw_one_page_of_rows_and_filter(etcd, page, url):
    await write(etcd, workers(range(1, 10_001)))
    await page.goto(url)
    await expect(page.locator("#workers h2")).to_contain_text("10,000")
    await expect(page.locator("#workers tbody tr")).to_have_count(25)
    await page.locator("#workers button").click()
    await expect(page.locator("#workers tbody tr")).to_have_count(225)
    await write(etcd, card(9999, taints=["Canary"]) | gone(worker(1)))
    await page.get_by_label("Filter").fill("canary llama")
    await expect(page.locator("#workers h2")).to_contain_text("1 of 9,999")
    await lists_workers(page, 9999)


async def test_a_page_from_another_origin_cannot_read(cluster, page, url):
    async with served(cluster.endpoints) as other:
        await page.route("**/blank", lambda route: route.fulfill(body="<p>", content_type="text/html"))
        outcomes = []
        for origin in (url, f"http://{other.http}/"):
            await page.goto(f"{origin}blank")
            outcomes.append(await page.evaluate(f"fetch('{url}page/view').then(r => r.status, () => 'refused')"))
        assert outcomes == [200, "refused"]
