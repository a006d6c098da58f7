"""The join, with no etcd."""

import copy
import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Struct
from msgspec.structs import astuple

from rollbook.discovery._support.cache import ParseCache
from tests.rig.records import (
    ENDPOINT,
    Offline,
    card,
    contents,
    gone,
    instance,
    joined,
    key,
    lifecycle,
    manifest,
    mark,
    name,
    worker,
    workers,
)


@pytest.mark.parametrize("first, second", [(instance(1), card(1)), (card(1), instance(1))])
def test_a_worker_needs_both_an_instance_and_a_base_card(first, second):
    fleet = Offline()
    half = fleet.write(first)
    assert half.workers == {} and half.excluded[name(1)].state == "incomplete"
    whole = fleet.write(second)
    assert list(whole.workers) == [name(1)] and whole.excluded == {}
    assert fleet.write(gone(first)).workers == {}
    assert contents(fleet.write(gone(second))) == ({}, {}, {})


def test_a_worker_shows_its_records():
    (found,) = joined(worker(0x6BAA, taints=["zone=a"], max_num_seqs=256, later_field=1)).workers.values()
    assert (found.id, found.endpoint, found.model, found.taints) == ("6baa", ENDPOINT, "llama", {"zone=a"})
    assert found.url == "tcp://127.0.0.1:9/6baa/prod/llama/generate"
    assert found.runtime_config.max_num_seqs == 256
    assert pickle.loads(pickle.dumps(found)) == copy.deepcopy(found) == found


def test_a_worker_is_frozen():
    (found,) = joined(worker(1, topology_domains={"zone": "a"})).workers.values()
    with pytest.raises(AttributeError):
        found.url = "elsewhere"
    with pytest.raises(TypeError):
        found.runtime_config.topology_domains["zone"] = "b"


def test_nothing_that_workers_share_can_be_changed():
    file = {"path": "p", "checksum": "c"}
    nested = {"list": [{"a": 1}]}
    fields = dict.fromkeys(("user_data", "router_config", "prompt_formatter", "media_decoder"), nested)
    fields |= {"tokenizer": {"hf_tokenizer_json": file}, "extra_files": [file], "prompt_context": ["oai_chat"]}
    (found,) = joined(worker(1, fields=fields, runtime_data=nested, structural_tag=nested)).workers.values()
    reached = [found.card, found.runtime_config]
    for value in reached:
        if isinstance(value, Struct):
            reached += astuple(value)
        elif isinstance(value, dict | list):
            reached += value.values() if isinstance(value, dict) else value
            with pytest.raises(TypeError, match="read-only"):
                value.clear()
    assert found.card.user_data == nested == json.loads(json.dumps(found.card.user_data)) and len(reached) > 100


def test_a_copy_of_shared_json_can_be_changed():
    (found,) = joined(worker(1, fields={"user_data": {"list": [{}]}})).workers.values()
    copy.copy(found.card.user_data)["more"] = copy.deepcopy(found.card.user_data)["list"][0]["more"] = 1
    assert found.card.user_data == {"list": [{}]}


def test_a_cache_has_no_cliff_and_stays_within_its_bytes():
    parsed = []
    cache = ParseCache(parsed.append, limit=1000 * 1256)
    keys = [b"%1000d" % number for number in range(1050)]
    for _ in range(10):
        parsed.clear()
        assert not any(map(cache.__getitem__, keys))
    assert len(parsed) < 150 and len(cache) == 1000
    assert cache[bytes(2_000_000)] is None and sum(map(len, cache)) <= 1_256_000


def test_a_lora_card_neither_sets_nor_removes_the_config():
    lora = card(1, adapter="sql", data_parallel_start_rank=8, data_parallel_size=2)
    fleet = Offline(instance(1) | lora)
    assert fleet.view.current.workers == {}
    with_lora = fleet.write(card(1, data_parallel_size=4)).workers[name(1)]
    assert (with_lora.adapters, with_lora.runtime_config.data_parallel_size) == ({"sql"}, 4)
    without = fleet.write(gone(lora)).workers[name(1)]
    assert (without.adapters, without.runtime_config) == (set(), with_lora.runtime_config)


@pytest.mark.parametrize(
    "start, size, reason",
    [
        (0, 0, "data_parallel_size is 0; it must be 1 to 4096"),
        (0, 4097, "data_parallel_size is 4097"),
        (2**32 - 1, 1, "overflows"),
        (2**32 - 4096, 4096, "overflows"),
        (0, 1.5, "data_parallel_size"),
        (0, True, "data_parallel_size"),
    ],
)
def test_bad_ranks_exclude_a_worker_that_was_valid(start, size, reason):
    fleet = Offline(workers([1, 2]))
    snapshot = fleet.write(card(1, data_parallel_start_rank=start, data_parallel_size=size))
    assert list(snapshot.workers) == [name(2)]
    assert reason in snapshot.excluded[name(1)].reason


@pytest.mark.parametrize("start, size", [(0, 4096), (5000, 4096), (2**32 - 2, 1), (2**32 - 4097, 4096)])
def test_ranks_at_the_limits_are_fine(start, size):
    assert joined(worker(1, data_parallel_start_rank=start, data_parallel_size=size)).workers


def test_a_taint_update_replaces_the_set_and_an_equal_one_changes_nothing():
    fleet = Offline(worker(1, taints=["a", "b"]))
    changed = fleet.write(card(1, taints=["b", "c"]))
    assert changed.workers[name(1)].taints == {"b", "c"}
    assert fleet.write(card(1, taints=["c", "b", "c"], data_parallel_size=1)) is changed


def test_one_and_true_are_different_values():
    fleet = Offline(worker(1, runtime_data={"x": 1}))
    assert fleet.write(card(1, runtime_data={"x": True})).workers[name(1)].runtime_config.runtime_data["x"] is True


def test_a_taint_update_for_an_unknown_worker_makes_none():
    assert joined(card(7, taints=["a"])).workers == {}


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    "bad, reason",
    [
        ({key("mdc", 1): b"{"}, "model card is invalid"),
        ({key("mdc", 1): b""}, "model card is invalid"),
        ({key("mdc", 1): b'{"a":' * 100_000}, "model card is invalid"),
        ({key("instances", 1): b"\xff"}, "instance record is invalid"),
        ({key("mdc", 1): card(2)[key("mdc", 2)]}, "not its key"),
        ({key("mdc", 1): card(1, adapter="sql")[key("mdc", 1) + b"/sql"]}, "LoRA"),
        (instance(1, transport={"tcp": "a", "http": "b"}), "exactly one"),
        (instance(1, transport={"smoke": "a"}), "smoke"),
        (card(1, fields={"slug": None}), "slug"),
        (card(1, fields={"model_type": 7}), "model_type"),
        (card(1, fields={"worker_type": "boss"}), "worker_type"),
        (card(1, fields={"user_data": nested(200)}), "nested"),
        (card(1, fields={"later_field": nested(200)}), "nested"),
        (card(1, max_num_seqs=2**64), "overflows"),
    ],
)
def test_a_bad_record_excludes_only_its_worker(bad, reason):
    snapshot = joined(workers([1, 2]) | bad)
    assert list(snapshot.workers) == [name(2)]
    assert reason in snapshot.excluded[name(1)].reason


@pytest.mark.parametrize(
    "bad",
    [
        key("mdc", 1) + b"/sql",
        key("lifecycle", 1),
        key("marks", 1),
        key("instances", 1) + b"/more",
        b"v1/mdc/prod/junk",
        b"v1/instances/prod/llama/generate/\xff",
    ],
)
def test_a_bad_side_record_is_listed_and_leaves_the_worker(bad):
    fleet = Offline(worker(1))
    snapshot = fleet.write({bad: b"junk"})
    assert list(snapshot.workers) == [name(1)]
    assert [each.state for each in snapshot.excluded.values()] == ["invalid"]
    assert fleet.write({bad: None}).excluded == {}


def test_a_newer_format_asks_for_an_upgrade():
    (exclusion,) = joined(worker(1) | lifecycle(1, format=2)).excluded.values()
    assert "upgrade" in exclusion.reason and exclusion.owner == name(1)


def test_a_helper_instance_is_not_a_fault():
    (exclusion,) = joined(instance(1, "prod.llama.worker_kv_query_source_19")).excluded.values()
    assert exclusion.state == "helper"


def test_a_mark_cordons_and_taints_whatever_the_other_records_say():
    assert joined(worker(1, taints=["a"]) | mark(1, taints=["b"])).workers[name(1)].taints == {"a", "b"}
    assert joined(worker(1) | mark(1, cordoned=True, reason="fan")).excluded[name(1)].reason.startswith("fan")


@st.composite
def writes(draw):
    number = draw(st.integers(1, 5))
    endpoint = draw(st.sampled_from([ENDPOINT, ENDPOINT, ENDPOINT, "test.llama.generate"]))
    taints = draw(st.lists(st.sampled_from("abc"), max_size=2))
    size = draw(st.integers(1, 3))
    group = {
        "name": draw(st.sampled_from("gggh")),
        "size": size,
        "rank": draw(st.integers(0, size - 1)),
        "launch": draw(st.sampled_from([0, 0, 0, 1])),
        "headless": draw(st.sampled_from([False, False, True])),
    }
    state = draw(st.sampled_from(["ready", "ready", "ready", "paused"]))
    member = lifecycle(number, endpoint, state, group=group, claimed=draw(st.integers(0, 2)))
    records = draw(
        st.sampled_from(
            [
                worker(number, endpoint, taints=taints),
                worker(number, endpoint, taints=taints) | member,
                worker(number, endpoint, model="other", max_num_seqs=8) | member,
                instance(number, endpoint),
                card(number, endpoint, data_parallel_size=size - 1),
                card(number, endpoint, adapter=draw(st.sampled_from(["sql", "law"]))),
                lifecycle(number, endpoint, state, labels={"rack": "r1"}),
                manifest(f"Org/m{size}", endpoint.partition(".")[0], min_ready=number),
                mark(number, endpoint, cordoned=size == 1, taints=taints),
            ]
        )
    )
    return draw(st.sampled_from([records, records, records, gone(records), dict.fromkeys(records, b"junk")]))


histories = st.lists(writes(), min_size=5, max_size=30)


@settings(max_examples=60)
@given(histories)
def test_the_incremental_join_equals_one_from_scratch(history):
    fleet, store = Offline(), {}
    for records in history:
        before, after = fleet.view.current, fleet.write(records)
        store = {each: value for each, value in (store | records).items() if value is not None}
        assert contents(after) == contents(joined(dict(sorted(store.items(), reverse=True))))
        assert (after is before) == (contents(after) == contents(before))


def flat(snapshot):
    return {**snapshot.workers, **snapshot.excluded, **snapshot.groups, **snapshot.manifests}


@settings(max_examples=60)
@given(histories, st.data())
def test_changes_since_turns_any_snapshot_into_any_other(history, data):
    fleet = Offline()
    snapshots = [*map(fleet.write, history), joined(history[0] | worker(9))]
    older, newer = (snapshots[data.draw(st.integers(0, len(history)))] for _ in range(2))
    changes = newer.changes_since(older)
    assert {each: entry for each, entry in (flat(older) | changes.entries()).items() if entry} == flat(newer)
    assert all(flat(older).get(each) != entry for each, entry in changes.entries().items())
    assert changes.added.keys() == newer.workers.keys() - older.workers.keys()
    assert changes.removed == {each: older.workers[each] for each in older.workers.keys() - newer.workers.keys()}


def test_changes_since_a_snapshot_that_the_journal_has_forgotten():
    fleet = Offline(workers([1, 2]))
    first = fleet.view.current
    fleet.write(gone(worker(2)))
    for step in range(3000):
        last = fleet.write(card(1, taints=[str(step)]))
    changes = last.changes_since(first)
    assert (list(changes.updated), list(changes.removed)) == ([name(1)], [name(2)])


@settings(max_examples=60)
@given(histories)
def test_a_group_is_routable_whole_or_not_at_all(history):
    fleet = Offline()
    for snapshot in map(fleet.write, history):
        for group in snapshot.groups.values():
            members = [snapshot.get(member) for member in group.members]
            serving = [each and (each.name in snapshot.workers or each.state == "headless") for each in members]
            assert all(serving) if group.ready else not any(serving)
        grouped = {each.name for each in snapshot.workers.values() if each.group}
        assert grouped <= {member for group in snapshot.groups.values() for member in group.members}
