"""Routes, and each form that they are written in."""

import json
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbook.discovery import InvalidInput, ModelCard
from rollbook.watchers import Selector
from rollbook.watchers.fleet.readiness import models, ready_models
from rollbook.watchers.outputs.feeds import FEEDS
from rollbook.watchers.outputs.http_workers import is_ip
from rollbook.watchers.outputs.options import RenderOptions
from rollbook.watchers.outputs.routes import routes
from rollbook.watchers.outputs.snapshot_json import encode, snapshot_document
from rollbook.watchers.outputs.template import template_format
from rollbook.watchers.testing import MemoryFleet
from tests.rig.records import VARIED, Offline, card, instance, joined, mark, name, worker

HOSTILE = "a b\";}#$x\\'{{"


def rendered(feed, fleet, options=None):
    return FEEDS[feed].render(fleet.current, options or RenderOptions()).content.decode()


def served_by(fleet, **options):
    return {
        each.model: [one.worker.name for one in each.servers]
        for each in routes(fleet.current, RenderOptions(**options))
    }


def test_a_known_model_keeps_its_route_and_only_a_ready_one_has_servers():
    fleet = MemoryFleet()
    fleet.declare("parked")
    fleet.cordon(fleet.add(ModelCard(name="cordoned", aliases=["other"])))
    decode = fleet.add(ModelCard(name="split", worker_type="decode", needs=[["prefill"]]))
    assert served_by(fleet, departed={"gone"}) == {"parked": [], "cordoned": [], "other": [], "split": [], "gone": []}
    fleet.add(ModelCard(name="split", worker_type="prefill"), endpoint="default.prefill.generate")
    assert served_by(fleet)["split"] == served_by(fleet, role="decode")["split"] == [decode]
    assert served_by(fleet, role="aggregated")["split"] == []


def test_an_alias_may_have_a_split_of_its_own():
    fleet = MemoryFleet()
    old, new = (fleet.add(ModelCard(name=each, aliases=["chat"]), labels={"v": each}) for each in "ab")
    fleet.declare("chat", splits={"label=v=b": 0})
    assert served_by(fleet) == {"a": [old], "b": [new], "chat": [old]}


@pytest.mark.parametrize("feed", FEEDS)
def test_a_condition_that_would_be_ignored_is_refused(feed):
    with pytest.raises(InvalidInput, match="prefer"):
        FEEDS[feed].view_for(Selector(prefer={"a": 1}))
    if feed in ("traefik", "nginx", "haproxy"):
        with pytest.raises(InvalidInput, match="role=prefill"):
            FEEDS[feed].view_for(Selector(role="prefill"))


@pytest.mark.parametrize(("others", "percent"), [(2, 10), (2, 0.1), (600, 50)])
def test_haproxys_coarse_weights_still_meet_a_split(others, percent):
    fleet = MemoryFleet()
    for number in range(others + 1):
        fleet.add("llama", url=f"http://127.0.0.1:{number + 1}", labels={"n": str(number)})
    fleet.declare("llama", splits={"label=n=0": percent})
    weights = Counter()
    for port, weight in re.findall(r":(\d+) weight (\d+)", rendered("haproxy", fleet)):
        assert 1 <= int(weight) <= 256
        weights[port] += int(weight)
    assert 100 * weights["1"] / weights.total() == pytest.approx(percent, rel=0.02)


@pytest.mark.parametrize("feed", ["nginx", "haproxy", "llm-d"])
def test_an_odd_worker_is_left_out_with_a_reason(feed):
    odd = ["http://127.0.0.1:99999", "http://[1:2]:80", "http://nowhere:80", "http://127.0.0.1:80/a", "http://a b"]
    records = {}
    for number, url in enumerate(["http://known:81", *odd]):
        records |= instance(number, transport={"http": url}) | card(number)
    options = RenderOptions(addresses={"known": "127.0.0.9"})
    text = FEEDS[feed].render(joined(records), options).content.decode()
    assert set(re.findall(r"127\.0\.0\.\d+(?!:8080)", text)) == {"127.0.0.9"}
    assert set(options.left_out) == {name(number + 1) for number in range(len(odd))}


@pytest.mark.parametrize("feed", sorted(FEEDS.keys() - {"snapshot"}))
def test_no_http_client_is_sent_to_a_grpc_worker(feed):
    fleet = MemoryFleet()
    fleet.add("llama", url="http://127.0.0.7:1")
    fleet.add("llama", url="http://127.0.0.8:1", labels={"protocol": "grpc"})
    assert set(re.findall(r"127\.0\.0\.[78]", rendered(feed, fleet))) == {"127.0.0.7"}


def test_nginxs_processes_share_one_round():
    fleet = MemoryFleet()
    fleet.add("llama", url="http://127.0.0.7:1")
    assert re.search(r"zone rollbook8080 1m;\s+server 127.0.0.7:1 ", rendered("nginx", fleet))


def test_llm_d_gets_one_model_with_its_roles():
    fleet, options = MemoryFleet(), RenderOptions()
    fleet.add("llama", url="http://127.0.0.1:8000", labels={"rack": "r7", "note": "\x85"})
    fleet.add(ModelCard(name="llama", worker_type="prefill"), url="http://127.0.0.2")
    endpoints = sorted(json.loads(rendered("llm-d", fleet, options))["endpoints"], key=lambda each: each["address"])
    assert len({each.pop("name") for each in endpoints}) == 2
    assert endpoints == [
        {"address": "127.0.0.1", "port": "8000", "labels": {"rack": "r7", "llm-d.ai/role": "prefill-decode"}},
        {"address": "127.0.0.2", "port": "80", "labels": {"llm-d.ai/role": "prefill"}},
    ]
    later = fleet.add("qwen", url="http://127.0.0.3")
    assert "127.0.0.3" not in rendered("llm-d", fleet, options) and "'qwen'" in options.left_out[later]
    with pytest.raises(InvalidInput, match="--where model="):
        rendered("llm-d", fleet)


@pytest.fixture
def by_template(tmp_path):
    fleet = MemoryFleet()
    fleet.add(HOSTILE, url="http://[::1]:8000/a", labels={"k": "v\n"}, weight=3)
    fleet.add(HOSTILE, url="https://b", labels={"k": "模型"})

    def render(source):
        (path := tmp_path / "t.j2").write_bytes(source if isinstance(source, bytes) else source.encode())
        return template_format(path).render(fleet.current, RenderOptions()).content.decode()

    return render


def test_a_template_spells_unusual_text_out_and_json_has_it_whole(by_template):
    listed = '{% for w in routes[0].workers|sort(attribute="port") %}{{ w.address }} {{ w.share }} {{ w.labels.k }};'
    assert by_template(listed + "{% endfor %}\n") == "b:443 0.25 模型;[::1]:8000 0.75 v~0a;\n"
    assert re.fullmatch(r"[\w~]+", by_template("{{ workers[0].model ~ routes[0].model | upper }}"))
    assert {(w["model"], w["labels"]["k"]) for w in json.loads(by_template("{{ workers | tojson }}"))} == {
        (HOSTILE, "v\n"),
        (HOSTILE, "模型"),
    }
    assert by_template(b"\xef\xbb\xbfa\r\n{{ workers | length }}\r\n") == "a\n2\n"
    assert by_template("a{{ stamp }}") == by_template("a{{ stamp }}") != "a" + by_template("b{{ stamp }}")[1:]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n{% for w in workers %}", "line 2: Unexpected end"),
        ("{% if false %}{{ wrokers }}{% endif %}", "no variable 'wrokers'"),
        ("\n\n{{ workers[0].adress }}", "line 3: .*'adress'"),
        ("{{ workers.__class__.__mro__ }}", "unsafe"),
        ("{{ workers | nope }}", "nope"),
        ('{% include "other" %}', "another file"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ('{{ "a" * 10 ** 10 }}', "too large"),
        ('{% for _ in range(99) %}{{ "a" * 1000000 }}{% endfor %}', "64 MiB"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "nested too deeply"),
        ("{{ workers }}".encode("utf-16"), "UTF-8"),
        ("{{ workers }}".encode("utf-16-le"), "UTF-8"),
        (" \n", "empty"),
    ],
)
def test_a_templates_mistake_is_named(by_template, source, message):
    with pytest.raises(InvalidInput, match=f"t.j2.*{message}"):
        by_template(source)


def test_the_snapshot_feed_is_the_snapshots_json_after_each_change():
    source = Offline(VARIED)
    for change in ({}, card(1, taints=["new"]), mark(2, cordoned=True)):
        snapshot = source.write(change)
        assert (
            FEEDS["snapshot"].render(snapshot, RenderOptions()).content == encode(snapshot_document(snapshot)) + b"\n"
        )


@given(
    st.lists(
        st.tuples(*map(st.sampled_from, ("ab", "xy", ["aggregated", "prefill", "decode"], "01", "012"))), max_size=6
    )
)
@settings(max_examples=40)
def test_the_quick_test_of_readiness_agrees_with_the_full_one(specs):
    records = {}
    for number, (model, component, role, needs, zone) in enumerate(specs):
        fields = {"worker_type": role, "needs": [["prefill"]] * int(needs)}
        place = {"topology_domains": {"zone": zone}, "kv_transfer_domain": "zone"}
        records |= worker(number, f"prod.{component}.generate", model=model, fields=fields, **place)
    snapshot = joined(records)
    assert ready_models(snapshot) == {(each.namespace, each.name) for each in models(snapshot) if each.ready}


def test_only_an_address_in_its_usual_spelling_is_taken_for_one():
    assert all(map(is_ip, ("0.9.99.255", "199.249.100.1", "[::1]")))
    assert not any(map(is_ip, ("1.2.3.256", "1.2.3.04", "1.2.3", "1.2.3.4.5", "1.2.3.4\n", "[1.2.3.4]", "::1")))
