import json

import anyio
import pytest
from msgspec.structs import replace

from rollbook.discovery import Closed, InvalidInput, ModelCard, RuntimeConfig, connect, register
from rollbook.discovery.etcd.ops import Span
from rollbook.watchers import watch
from tests.rig.records import ENDPOINT, stored, worker, write
from tests.rig.waiting import live_with, until

CARD = ModelCard(name="llama-3-8b", runtime_config=RuntimeConfig(max_num_seqs=256))
URL = "http://worker-7:8000"


async def test_the_records_share_a_revision_and_a_lease_and_go_on_exit(cluster, etcd):
    async with register(etcd, ENDPOINT, CARD, url=URL) as me:
        kvs = (await (await etcd.link()).range(Span(b"v1/", b"v10"))).kvs
        assert [kv.key.decode() for kv in kvs] == [
            f"v1/{kind}/prod/llama/generate/{me.id}" for kind in ("instances", "lifecycle", "mdc")
        ]
        assert len({(kv.mod_revision, kv.lease) for kv in kvs}) == 1
        assert kvs[0].lease not in (0, int(me.id, 16))
        assert json.loads(kvs[0].value)["transport"] == {"http": URL}
    assert (cluster.keys(), cluster.leases(), me.status) == ([], [], "closed")
    with pytest.raises(Closed):
        await me.set_taints({"late"})


async def test_an_idle_worker_outlives_its_ttl_and_writes_nothing(cluster, etcd):
    async with register(etcd, ENDPOINT, CARD, url=URL, ttl=1, taints={"a"}) as me:
        revision = cluster.revision()
        await me.set_taints({"a"})
        await me.set_card(CARD)
        await anyio.sleep(2)  # Time itself is under test.
        assert cluster.revision() == revision and len(cluster.keys()) == 3


async def test_the_id_follows_from_endpoint_and_url(etcd):
    ids = []
    for url, given in [(URL, None), (URL + "/", None), ("http://worker-8:8000", None), (URL, "00AB")]:
        async with register(etcd, ENDPOINT, CARD, url=url, id=given) as me:
            ids.append(me.id)
    assert ids[0] == ids[1] != ids[2] and ids[3] == "ab"


async def test_a_worker_changes_taints_adapters_and_card_and_withdraws(etcd):
    async with watch(etcd) as fleet, register(etcd, ENDPOINT, CARD, url=URL) as me:

        async def sees(condition):
            await until(fleet, lambda s: me.name in s.workers and condition(s.workers[me.name]))

        assert await me.set_taints({"zone=a", "gpu=h100"})
        await me.set_taints({"zone=b"})
        await sees(lambda w: w.taints == {"zone=b"})
        for adapter in ("Org/A", "org_a", "数学"):  # The first two have one slug, and the last has none.
            await me.add_adapter(adapter)
        await sees(lambda w: w.adapters == {"Org/A", "org_a", "数学"})
        await me.remove_adapter("Org/A")
        await me.set_card(replace(CARD, name="llama-4"))
        await sees(lambda w: (w.model, w.taints, w.adapters) == ("llama-4", {"zone=b"}, {"org_a", "数学"}))
        await me.withdraw("updating weights")
        assert (await live_with(fleet, 0)).excluded[me.name].reason == "updating weights"
        assert not any(b"instances" in key for key in await stored(etcd))
        await me.resume()
        await live_with(fleet, 1)


async def test_topology_taints_are_derived_and_reserved(etcd):
    card = ModelCard(name="m", runtime_config=RuntimeConfig(topology_domains={"zone": "z1"}))
    async with register(etcd, ENDPOINT, card, url=URL) as me, watch(etcd) as fleet:
        await me.set_taints(fleet.current.workers[me.name].taints | {"a"})
        await me.set_taints({"b"})
        await until(fleet, lambda s: s.workers[me.name].taints == {"b", "dynamo.topology/zone=z1"})
        with pytest.raises(InvalidInput, match="reserved"):
            await me.set_taints({"dynamo.topology/zone=z2"})
        with pytest.raises(InvalidInput, match="set of strings"):
            await me.set_taints("zone=a")
        assert me.taints == {"b"}


async def test_concurrent_changes_all_land(etcd):
    async with register(etcd, ENDPOINT, CARD, url=URL) as me, watch(etcd) as fleet:
        async with anyio.create_task_group() as tasks:
            for number in range(30):
                tasks.start_soon(me.add_adapter, f"lora-{number}")
        await until(fleet, lambda s: len(s.workers[me.name].adapters) == 30)


def config(**fields):
    return ModelCard(name="m", runtime_config=RuntimeConfig(**fields))


REFUSED = [
    ({"card": config(data_parallel_size=0)}, "data_parallel_size is 0"),
    ({"card": config(max_num_seqs="many")}, "max_num_seqs"),
    ({"card": config(taints="zone=a")}, "taints"),
    ({"card": config(topology_domains={"zone": "a=b"})}, "topology_domains"),
    ({"card": config(kv_transfer_domain="zone")}, "kv_transfer_domain"),
    ({"card": ModelCard(name=" ")}, "name is empty"),
    ({"card": ModelCard(name="m", user_data=object())}, "JSON"),
    ({"card": config(tokenizer_backend="fastoken")}, "tokenizer_backend has 'fastoken'; its values are default"),
    ({"card": config(structural_tag_mode={"on": 1})}, "structural_tag_mode must be text"),
    ({"card": ModelCard(name="m", model_type="Chat | chat")}, "model_type has 'chat'"),
    ({"card": ModelCard(name="m", needs=[["prefil"]])}, "needs has 'prefil'"),
    ({"card": ModelCard(name="m", tokenizer={"hf_tokenizer_json": "t.json"})}, "a path and a checksum"),
    ({"card": None}, "needs a model card"),
    ({"endpoint": "prod.llama"}, "NAMESPACE.COMPONENT.ENDPOINT"),
    ({"endpoint": "prod.a/b.generate"}, "NAMESPACE.COMPONENT.ENDPOINT"),
    ({"url": "worker-7:8000"}, "must be http://"),
    ({"url": "http://0.0.0.0:8000"}, "listen on"),
    ({"url": "tcp://worker-7:9/x"}, "IP address"),
    ({"url": "http://user:hunter2@worker-7"}, "credentials"),
    ({"url": "http://worker-7/?key=hunter2"}, "credentials"),
    ({"url": ""}, "needs a URL"),
    ({"id": "xyz"}, "hex"),
    ({"ttl": 0}, "TTL"),
    ({"labels": {"a": 1}}, "labels"),
]


async def test_what_readers_would_exclude_is_refused_before_any_write(cluster, etcd):
    for change, message in REFUSED:
        with pytest.raises(InvalidInput, match=message) as refusal:
            async with register(etcd, **{"endpoint": ENDPOINT, "card": CARD, "url": URL} | change):
                pass
        assert "hunter2" not in str(refusal.value)
    assert (cluster.revision(), cluster.leases()) == (1, [])


async def test_an_http_engine_is_kept_out_of_a_dynamo_namespace(etcd):
    await write(etcd, worker(1, "dynamo.backend.generate"))
    with pytest.raises(InvalidInput, match="has Dynamo workers"):
        async with register(etcd, "dynamo.other.generate", CARD, url=URL):
            pass
    async with register(etcd, "dynamo2.backend.generate", CARD, url=URL):
        async with (
            register(etcd, "dynamo.backend.generate", CARD, url="tcp://127.0.0.1:9/x"),
            watch(etcd) as fleet,
        ):
            assert len(fleet.current.workers) == 3


async def test_tenants_with_different_key_prefixes_do_not_meet(cluster, etcd):
    async with connect(cluster.endpoints, key_prefix="acme") as acme, watch(acme) as theirs:
        async with register(acme, ENDPOINT, CARD, url=URL), watch(etcd) as ours:
            await live_with(theirs, 1)
            assert ours.current.workers == {} and len(cluster.keys("acme/v1/")) == 3


async def test_an_error_in_the_block_arrives_bare(cluster):
    with pytest.raises(KeyError):
        async with connect(cluster.endpoints) as etcd, watch(etcd), register(etcd, ENDPOINT, CARD, url=URL):
            raise KeyError
    assert cluster.keys() == []


async def test_shielded_clean_up_of_a_cancelled_block_can_still_withdraw(cluster):
    with anyio.CancelScope() as outer:
        async with (
            connect(cluster.endpoints) as etcd,
            watch(etcd) as fleet,
            register(etcd, ENDPOINT, CARD, url=URL) as me,
        ):
            outer.cancel()
            with anyio.CancelScope(shield=True):
                assert await me.withdraw()
                last = await until(fleet, lambda s: me.name in s.excluded)
    assert last.status == "live" and cluster.keys() == []


async def test_a_misspelt_keyword_is_a_type_error(cluster, etcd):
    for option in ("taint", "in_flight", "restarted"):
        with pytest.raises(TypeError, match=option):
            register(etcd, ENDPOINT, CARD, url=URL, **{option: 1})
    async with register(etcd, ENDPOINT, CARD, url=URL) as me:
        with pytest.raises(TypeError, match="status"):
            await me.update(taints={"a"}, status="draining")
        assert cluster.revision() == 2
