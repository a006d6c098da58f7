"""The answers behind the page."""

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook.discovery import InvalidInput
from rollbook.watchers import Selector
from rollbook.watchers.fleet.selector import CONDITIONS
from rollbook.watchers.monitoring.history import History
from rollbook.watchers.serve.page.filtering import Filter, filter_text
from tests.rig.records import lifecycle, manifest, worker, write
from tests.rig.serving import served
from tests.rig.waiting import eventually


async def test_many_pages_share_the_work_of_one(cluster, etcd, monkeypatch):
    async def shows(count, query=""):
        async with session.get(f"http://{serving.http}/page/view?{query}") as response:
            return response.ok and (await response.json())["sections"]["workers"]["total"] == count

    judged, models = [], History.models
    monkeypatch.setattr(History, "models", lambda *arguments: judged.append(arguments) or models(*arguments))
    await write(etcd, worker(1))
    async with served(cluster.endpoints) as serving, aiohttp.ClientSession() as session:
        await eventually(lambda: shows(1))
        await write(etcd, worker(2))
        await eventually(lambda: shows(2))
        for query in ("q=a", "role=decode", "worker=none", "rows.workers=x&rows.models=" + "9" * 5000, "q=%ff%00"):
            assert await shows(2, query)
    assert len(judged) == 2


async def test_the_problems_have_a_crash_with_no_model_and_not_a_model_that_may_be_down(cluster, etcd):
    await write(
        etcd, manifest("retired", "other", min_ready=0) | lifecycle(1, state="gone", last_words={"exit_status": 2})
    )
    async with served(cluster.endpoints) as serving, aiohttp.ClientSession() as session:

        async def view():
            async with session.get(f"http://{serving.http}/page/view?q=down") as response:
                return response.ok and await response.json()

        shown = await eventually(view)
    (problem,) = shown["sections"]["problems"]["rows"]
    assert "exit status 2" in problem["causes"][0]["reason"] and (shown["down"], shown["idle"]) == (0, 1)


@given(st.text(min_size=1))
@pytest.mark.slow
def test_any_value_survives_the_way_from_an_address_into_the_filter(value):
    text = filter_text([("taint", value), ("utm_source", "x"), ("model", value)])
    assert Filter.parse(text) == Filter.parse(filter_text([("q", text)]))
    assert Filter.parse(text).where == Selector(model=value, taints={value})


@pytest.mark.parametrize("kind", CONDITIONS)
def test_each_condition_means_what_it_does_on_the_command_line(kind):
    term = f"{kind}={'decode' if kind == 'role' else 'a=b:1'}"
    assert Filter.parse(f"Some {term} NOT  ready") == Filter(where=Selector.parse([term]), ready=False, words=("some",))


@pytest.mark.parametrize(
    ("text", "message"),
    [("state=down", "not one of ready"), ("scope=a scope=b", "both"), ("scope=a..b", "NAMESPACE"), ("a " * 33, "32")],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(InvalidInput, match=message):
        Filter.parse(text)
