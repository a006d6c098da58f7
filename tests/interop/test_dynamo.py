import json

import pytest
from msgspec.structs import replace

from rollbook.discovery import InvalidInput, ModelCard, RuntimeConfig, register
from rollbook.discovery.format.cards import DisaggregatedEndpoint, KvStateEndpoint
from rollbook.watchers import watch
from rollbook.watchers.routing import models
from tests.rig.dynamo import Dynamo
from tests.rig.processes import Process, finish, run
from tests.rig.programs import conda
from tests.rig.records import CARD, stored
from tests.rig.serving import served
from tests.rig.waiting import eventually, live_with, until

pytestmark = pytest.mark.interop

BACKEND = "dynamo.backend.generate"


async def answers(node, expected, method, **arguments):
    async def matches():
        return await node.ask(method, **arguments) == expected

    await eventually(matches)


async def grpcurl(address, *arguments, data=None):
    flags = ["-d", json.dumps(data)] if data else []
    return (await finish(Process(conda("grpcurl"), "-plaintext", *flags, address, *arguments))).out


async def test_real_workers_appear_in_the_watch_in_ls_and_through_grpcurl(cluster, etcd):
    with (
        Dynamo(cluster.endpoints, BACKEND) as base,
        Dynamo(cluster.endpoints, "pd.prefill.generate") as prefill,
        Dynamo(cluster.endpoints, "pd.backend.generate") as decode,
    ):
        async with watch(etcd) as fleet, served(cluster.endpoints) as serving:

            async def everywhere(expected):
                """Roles, taints and adapters by id, through each of the three interfaces."""
                await until(
                    fleet,
                    lambda s: (
                        {w.id: (w.role, sorted(w.taints), sorted(w.adapters)) for w in s.workers.values()} == expected
                    ),
                )
                listed = (await run("ls", "--json", etcd=cluster.endpoints)).json
                fetched = json.loads(await grpcurl(serving.grpc, "rollbook.v1.Discovery/GetSnapshot"))
                for document in (listed, fetched):
                    assert {
                        w["id"]: (w["role"], w.get("taints", []), w.get("adapters", [])) for w in document["workers"]
                    } == expected

            config = {
                "max_num_seqs": 256,
                "data_parallel_start_rank": 4,
                "data_parallel_size": 4,
                "topology_domains": {"zone": "z1"},
            }
            own = await base.ask("serve", taints=["pool=blue"], **config)
            await base.ask("add_lora", name="Org/My LoRA")
            pair = {await decode.ask("serve", role="decode", needs=["prefill"]): ("decode", [], [])}
            pair[await prefill.ask("serve", role="prefill", needs=["decode"])] = ("prefill", [], [])
            zone = "dynamo.topology/zone=z1"
            await everywhere(pair | {own: ("aggregated", [zone, "pool=blue"], ["Org/My LoRA"])})
            found = fleet.current.workers[f"{BACKEND}/{own}"]
            assert {name: getattr(found.runtime_config, name) for name in config} == config
            assert found.model == "demo/Model-X" and found.url.startswith("tcp://127.0.0.1:")
            assert [model.ready for model in models(fleet.current)] == [True, True]
            assert all(each.state == "helper" for each in fleet.current.excluded.values())

            await base.ask("set_taints", taints=["pool=green"])
            await base.ask("remove_lora", name="Org/My LoRA")
            await everywhere(pair | {own: ("aggregated", [zone, "pool=green"], [])})
            with pytest.raises(InvalidInput, match="has Dynamo workers"):
                async with register(etcd, "dynamo.other.generate", CARD, url="http://a:1"):
                    pass
            await base.ask("stop")
            await everywhere(pair)

            assert "rollbook.v1.Discovery" in await grpcurl(serving.grpc, "list")
            assert "rpc Watch" in await grpcurl(serving.grpc, "describe", "rollbook.v1.Discovery.Watch")
            assert '"SERVING"' in await grpcurl(serving.grpc, "grpc.health.v1.Health/Check")
            assert "demo/Model-X" in await grpcurl(
                serving.grpc, "rollbook.v1.Discovery/Explain", data={"worker": min(pair)}
            )


async def test_dynamos_watch_and_router_follow_a_worker_of_ours(cluster, etcd):
    config = RuntimeConfig(taints={"blue"}, runtime_data={"version": "1"})
    card = ModelCard(name="demo/Model-X", model_input="Tokens", kv_cache_block_size=16, runtime_config=config)
    with Dynamo(cluster.endpoints, BACKEND) as frontend:
        async with register(etcd, BACKEND, card, url="tcp://127.0.0.1:9/1/generate", adapters={"sql"}) as me:
            assert await frontend.ask("joined", key="version", value="1") == [me.id]
            await answers(frontend, [me.id, 1], "route", taint="blue")
            await me.set_taints({"green"})
            await answers(frontend, [me.id, 1], "route", taint="green")
            assert await frontend.ask("route", taint="blue") is None
            for size in (2, 3, 4):
                await me.set_card(replace(card, runtime_config=RuntimeConfig(data_parallel_size=size)))
                await answers(frontend, [me.id, size], "route", taint="green")
            await me.withdraw()
            await answers(frontend, [], "instances")


async def test_dynamo_accepts_a_card_with_every_field_that_we_write(cluster, etcd):
    config = RuntimeConfig(
        total_kv_blocks=2**40,
        context_length=8,
        topology_domains={"zone": "a"},
        runtime_data={"a": [1]},
        stable_routing_id="pod-0",
        tokenizer_backend="default",
        kv_state_endpoint=KvStateEndpoint("a", "b", "c"),
        kv_transfer_domain="zone",
        kv_transfer_enforcement="preferred",
        kv_transfer_preferred_weight=0.85,
        disaggregated_endpoint=DisaggregatedEndpoint(bootstrap_port=8998),
    )
    card = ModelCard(name="Org/模型", aliases=["a"], worker_type="decode", needs=[["prefill"]], runtime_config=config)
    with Dynamo(cluster.endpoints, BACKEND) as frontend:
        async with register(etcd, BACKEND, card, url="tcp://127.0.0.1:9/x", adapters={"sql"}):
            cards = [json.loads(value)["card_json"] for key, value in (await stored(etcd)).items() if b"/mdc/" in key]
            assert [await frontend.ask("accepts", card=json.dumps(each)) for each in cards] == [True, True]


async def test_our_cli_taints_and_cordons_a_real_worker_and_dynamo_follows(cluster, etcd):
    with Dynamo(cluster.endpoints, BACKEND) as worker, Dynamo(cluster.endpoints, BACKEND) as frontend:
        async with watch(etcd) as fleet:
            own = await worker.ask("serve", taints=["own"])
            await answers(frontend, [own, 1], "route", taint="own")
            await run("taint", "add", own, "canary", etcd=cluster.endpoints)
            await answers(frontend, [own, 1], "route", taint="canary")
            await run("cordon", own, "--yes", etcd=cluster.endpoints)
            await answers(frontend, [], "instances")
            await answers(frontend, None, "route")
            await run("uncordon", own, etcd=cluster.endpoints)
            await answers(frontend, [own], "instances")
            await answers(frontend, [own, 1], "route", taint="canary")
            assert await frontend.ask("call", worker=own) == [{"hello": 1}]
            await run("taint", "remove", own, "canary", etcd=cluster.endpoints)
            await answers(frontend, None, "route", taint="canary")
            assert await frontend.ask("route", taint="own") == [own, 1]
            await run("taint", "add", own, "left-behind", etcd=cluster.endpoints)
            await worker.ask("stop")
            await live_with(fleet, 0)
            await run("marks", "prune", etcd=cluster.endpoints)
            assert cluster.keys("v1/marks/") == []
