"""What the sidecar makes of each kind of engine, on stand-ins. `tests/engines` has the real ones."""

import re
import ssl

import aiohttp
import anyio
import pytest
from aiohttp import web

from rollbook.discovery._support.tasks import background, task_group
from rollbook.watchers import cordon, drain, restart, uncordon, watch
from rollbook.watchers.fleet.entries import as_worker, state_of
from tests.rig.certificates import Authority
from tests.rig.processes import run
from tests.rig.records import record, stored
from tests.rig.sidecars import asked_again, sidecar
from tests.rig.standins import Ollama, SGLang, StandIn, Vllm
from tests.rig.waiting import becomes, eventually, live_with, until

OLD = {"version": (0, 33)}


@pytest.fixture
async def fleet(etcd):
    async with watch(etcd) as watching:
        yield watching


async def test_vllms_card_follows_the_engine_and_is_written_only_on_change(cluster, etcd, fleet):
    async with Vllm().listening() as engine, sidecar(etcd, engine.url + "/v1", taints=["a"], role="decode"):
        first = await becomes(fleet, "ready")
        config = first.runtime_config
        assert (first.url, first.model, first.role, first.taints) == (engine.url, "llama", "decode", {"a"})
        assert (config.context_length, config.total_kv_blocks, first.card.kv_cache_block_size) == (2048, 91, 128)
        assert first.card.needs == (("prefill",),)
        revision = cluster.revision()
        await asked_again(engine, "/metrics")
        assert cluster.revision() == revision
        seen = record(fleet)
        engine.names, engine.adapters = ["llama", "chat"], ["sql", "x" * 300]
        found = await becomes(fleet, "ready", lambda w: (w.aliases, w.adapters) == (("chat",), {"sql"}))
        assert "1 of its adapters" in found.lifecycle.caveats[0]
        engine.started += 1  # It restarted between two probes.
        await becomes(fleet, "ready", lambda w: w.incarnation != first.incarnation)
        assert all(snapshot.workers for snapshot in seen)


async def test_vllms_weight_version_is_new_when_it_resumes_and_unknown_when_it_cannot_tell(etcd, fleet):
    async with Vllm(dev_mode=True).listening() as engine, sidecar(etcd, engine.url):
        assert (await becomes(fleet, "ready")).weight_version == "default"
        engine.asleep = True
        await becomes(fleet, "paused")
        engine.asleep, engine.weight_version = False, "7"
        assert (await becomes(fleet, "ready")).weight_version == "7"
        engine.get_weight_info = lambda: 500
        await becomes(fleet, "ready", lambda worker: worker.weight_version is None)


@pytest.mark.parametrize("stats", [True, False], ids=["counted", "uncounted"])
@pytest.mark.parametrize("state", ["ready", "paused"])
async def test_a_worker_returns_from_an_update_with_its_new_weight_version(etcd, fleet, stats, state):
    def update_weights(step):
        if step.stage == "restarting":
            engine.weight_version = "7"

    standin = Vllm(dev_mode=True, stats=stats, asleep=state == "paused")
    async with standin.listening() as engine, sidecar(etcd, engine.url, probe_interval=60):
        name = (await becomes(fleet, state)).name
        options = {"restarts": False, "force": True, "allow_unproved": True, "timeout": 20}
        await restart(etcd, name, command="true", progress=update_weights, **options)
        now = await until(fleet, lambda now: not now.get(name).mark)
        assert (state_of(now.get(name)), as_worker(now.get(name)).weight_version) == (state, "7")


async def test_the_pause_of_a_busy_sglang_does_not_wait_for_the_next_probe(etcd, fleet):
    async with SGLang(running=3).listening() as engine:
        async with sidecar(etcd, engine.url, probe_interval=600, hang_timeout=2000):
            await becomes(fleet, "ready")
            engine.asleep = True
            await becomes(fleet, "paused")


async def post(url):
    async with aiohttp.request("POST", url) as response:
        return response.status


async def until_not_asked(engine):
    """The sidecar has found that the counters follow the core."""

    async def is_left_alone():
        before = engine.asked["/is_sleeping"]
        await asked_again(engine, "/metrics/", 4)
        return engine.asked["/is_sleeping"] == before

    await eventually(is_left_alone)


async def test_a_vllm_with_several_api_servers_is_read_by_its_whole_page(etcd, fleet):
    engine = Vllm(get_metrics_=lambda: 'http_requests_total{handler="/v1/models",method="GET",status="2xx"} 1.0\n')
    async with engine.listening(), sidecar(etcd, engine.url):
        assert (await becomes(fleet, "ready")).lifecycle.counts_requests


async def test_a_vllm_that_was_paused_before_its_sidecar_came_is_left_alone(etcd, fleet):
    engine = Vllm(dev_mode=True, counters=True, **OLD)
    async with engine.listening():
        await post(engine.url + "/pause")
        async with sidecar(etcd, engine.url):
            await becomes(fleet, "paused")
            await until_not_asked(engine)
            await post(engine.url + "/resume")
            await becomes(fleet, "ready")


async def test_no_question_is_left_open_in_a_vllm_whose_core_hangs(etcd, fleet):
    """It would keep vLLM from exiting once that core is killed."""
    engine = Vllm(dev_mode=True, counters=True, **OLD)
    async with engine.listening(), sidecar(etcd, engine.url, hang_timeout=0.5):
        await becomes(fleet, "ready")
        await until_not_asked(engine)
        asked, engine.running = (engine.asked["/is_sleeping"], engine.asked["/weight_info"]), 1
        engine.core_hung.set(True)
        await becomes(fleet, "unhealthy")
        assert (engine.asked["/is_sleeping"], engine.asked["/weight_info"]) == asked


async def test_a_call_that_pauses_or_resumes_vllm_is_followed_by_a_question(etcd, fleet):
    engine = Vllm(dev_mode=True, counters=True, **OLD)
    async with engine.listening(), sidecar(etcd, engine.url, hang_timeout=2000):
        for route, state in ("/resume", "ready"), ("/pause", "paused"), ("/resume", "ready"):
            await until_not_asked(engine)
            await post(engine.url + route)
            await becomes(fleet, state)


async def test_a_pause_that_no_counter_shows_is_found_by_the_requests_that_it_turns_away(etcd, fleet):
    engine = Vllm(dev_mode=True, counters=True, **OLD)
    async with engine.listening(), sidecar(etcd, engine.url, hang_timeout=2):
        await becomes(fleet, "ready")
        await until_not_asked(engine)
        engine.asleep = True
        assert await post(engine.url + "/v1/completions") == 503
        await becomes(fleet, "paused")
        engine.asleep, engine.weight_version = False, "7"
        assert (await becomes(fleet, "ready")).weight_version == "7"


async def test_an_idle_vllm_is_asked_little(etcd, fleet):
    async with Vllm(post_v1_load_lora_adapter=None).listening() as engine, sidecar(etcd, engine.url):
        await becomes(fleet, "ready")
        engine.running = 1  # A connection that stays idle.
        await asked_again(engine, "/metrics", 4)
        engine.asked.clear()
        await asked_again(engine, "/health", 10)
        assert (
            engine.asked.keys() == {"/health", "/metrics"}
            and engine.asked["/metrics"] <= engine.asked["/health"] / 2 + 1
        )


async def test_sglangs_card_and_pause_with_a_key_that_never_reaches_etcd(etcd, fleet, tmp_path):
    (key_file := tmp_path / "key").write_text("hunter2\n")
    async with SGLang(key="hunter2", mode="prefill").listening() as engine:
        async with sidecar(etcd, engine.url):
            await becomes(fleet, "starting", lambda each: "401; check ROLLBOOK_ENGINE_API_KEY" in each.reason)
        async with sidecar(etcd, engine.url, api_key_file=str(key_file)):
            found = await becomes(fleet, "ready")
            config, bootstrap = found.runtime_config, found.runtime_config.disaggregated_endpoint
            blocks = config.total_kv_blocks * found.card.kv_cache_block_size
            assert (found.role, blocks, config.max_num_seqs) == ("prefill", 8192, 8)
            assert (bootstrap.bootstrap_host, bootstrap.bootstrap_port) == ("127.0.0.1", 8998)
            engine.asleep = True
            await becomes(fleet, "paused")
            engine.asleep, engine.weight_version = False, "7"
            assert (await becomes(fleet, "ready")).runtime_config.runtime_data == {"weight_version": "7"}
            assert not any(b"hunter2" in value for value in (await stored(etcd)).values())
            assert not engine.asked.keys() & {"/health", "/health_generate", "POST /generate"}


@pytest.mark.parametrize("settings", [OLD, {"stats": False}], ids=["0.33", "no stats"])
async def test_a_paused_vllm_is_left_alone_whatever_its_gauges_say(cluster, etcd, fleet, settings):
    engine = Vllm(dev_mode=True, asleep=True, running=1, shown=1, **settings)
    async with engine.listening(), sidecar(etcd, engine.url, hang_timeout=0.4):
        assert (await becomes(fleet, "paused")).worker.model == "llama"
        engine.core_hung.set(True)  # It is taking new weights.
        await becomes(fleet, "paused", lambda each: "not answered" in each.reason)
        assert not engine.asked.keys() & {"/health_generate", "POST /v1/completions"}
        engine.asleep, engine.gauge_says_asleep = False, True
        engine.core_hung.set(False)
        await becomes(fleet, "ready")


async def test_an_old_vllm_tells_of_a_pause_apart_from_its_sleep(etcd, fleet):
    engine = Vllm(version=(0, 13), get_is_paused=lambda: {"is_paused": engine.asleep})
    async with engine.listening(), sidecar(etcd, engine.url):
        await becomes(fleet, "ready")
        engine.asleep = True
        await becomes(fleet, "paused")


@pytest.mark.parametrize(
    "kind, settings, part",
    [
        (Vllm, {}, "core_hung"),
        (Vllm, OLD, "core_hung"),
        (Vllm, OLD | {"stats": False}, "core_hung"),
        (Vllm, {"dev_mode": True}, "core_hung"),
        (SGLang, {}, "core_hung"),
        (SGLang, {}, "detokenizer_hung"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
async def test_a_hang_that_no_gauge_shows_is_found(etcd, fleet, kind, settings, part):
    async with kind(**settings).listening() as engine, sidecar(etcd, engine.url, hang_timeout=0.3):
        await becomes(fleet, "ready")
        getattr(engine, part).set(True)
        engine.running = 1
        assert not (await becomes(fleet, "unhealthy")).lifecycle.finishing
        getattr(engine, part).set(False)
        await becomes(fleet, "ready")


async def test_gauges_that_froze_are_settled_by_one_request(etcd, fleet):
    async with Vllm(**OLD).listening() as engine, sidecar(etcd, engine.url):
        await becomes(fleet, "ready")
        seen, engine.shown = record(fleet), 90
        await eventually(lambda: engine.shown == 0)
        await asked_again(engine, "/metrics")
        assert seen == []


async def test_a_vllm_that_is_stopping_is_withdrawn_though_its_steps_advance(etcd, fleet):
    def metrics():
        engine.step()
        return Vllm.get_metrics(engine)

    engine = Vllm(running=1, get_metrics=metrics, **OLD)
    async with engine.listening(), sidecar(etcd, engine.url):
        await becomes(fleet, "ready")
        engine.post_v1_completions, engine.aborted = lambda: {"choices": [{"finish_reason": "abort"}]}, 1
        assert (await becomes(fleet, "unhealthy")).lifecycle.finishing


@pytest.mark.slow
async def test_slow_is_not_dead(etcd, fleet):
    """Each answer takes a quarter of the hang timeout, and our own request never gets its turn."""

    async def keep_stepping():
        while True:
            engine.step()
            await anyio.sleep(2)

    engine = Vllm(running=9, delay=1, post_v1_completions=anyio.sleep_forever, **OLD)
    async with engine.listening(), background() as tasks, sidecar(etcd, engine.url, hang_timeout=6):
        tasks.start_soon(keep_stepping)
        await becomes(fleet, "ready")
        seen = record(fleet)
        await asked_again(engine, "/health", 5)
        assert seen == []


@pytest.mark.parametrize("settings", [{}, {"get_ready": None, "get_v1_loads": None}], ids=["1.0.1", "0.5.7"])
async def test_sglang_is_starting_while_it_warms_up(etcd, fleet, settings):
    async with SGLang(warming=True, **settings).listening() as engine, sidecar(etcd, engine.url):
        await becomes(fleet, "starting", lambda each: "503" in each.reason or "warming up" in each.reason)
        engine.warming = False
        found = await becomes(fleet, "ready")
        assert found.lifecycle.counts_requests == (not settings)


async def test_an_sglang_that_can_release_its_memory_gets_no_request(cluster, etcd, fleet):
    async with SGLang(memory_saver=True).listening() as engine, sidecar(etcd, engine.url):
        await becomes(fleet, "ready")
        explained = await run("explain", engine.url, etcd=cluster.endpoints)
        assert "can't see" in explained.out and "--enable-memory-saver" in explained.out
        assert not engine.asked["POST /generate"]


@pytest.mark.parametrize("kind", [Vllm, SGLang])
async def test_a_drain_waits_through_a_first_prefill(etcd, fleet, kind):
    counts = []
    async with kind().listening() as engine, sidecar(etcd, engine.url), task_group() as tasks:
        await becomes(fleet, "ready")
        engine.core_hung.set(True)  # One long step, before which every count was 0.
        engine.running = 3
        tasks.start_soon(lambda: drain(etcd, engine.url, force=True, progress=lambda now: counts.append(now.in_flight)))
        await becomes(fleet, "cordoned")
        await anyio.sleep(0.7)  # Past the first count.
        assert set(counts) == {None}
        engine.core_hung.set(False)
        await eventually(lambda: 3 in counts)
        engine.running = engine.shown = 0
    assert counts[-2:] == [3, 0]


async def test_each_data_parallel_rank_is_counted(etcd, fleet):
    def two_ranks():
        page = Vllm.get_metrics(engine)
        return page + "\n".join(re.findall('.*engine="0".*', page)).replace('engine="0"', 'engine="1"')

    def complete():
        ranks.add(engine.request.headers["X-data-parallel-rank"])
        return {}

    ranks, engine = set(), Vllm(get_metrics=two_ranks, post_v1_completions=complete)
    async with engine.listening(), sidecar(etcd, engine.url):
        assert (await becomes(fleet, "ready")).runtime_config.data_parallel_size == 2
        await drain(etcd, engine.url, force=True)
        assert ranks == {"0", "1"}


async def test_gauges_under_other_names_are_not_zero(etcd, fleet):
    engine = Vllm(get_metrics=lambda: 'vllm:num_requests_running_total 3\nvllm_num_requests_waiting{a="b"} 1\n')
    async with engine.listening(), sidecar(etcd, engine.url):
        assert "--disable-log-stats" in (await becomes(fleet, "ready")).lifecycle.caveats[0]
        assert [each.phase for each in await drain(etcd, engine.url, force=True)] == ["unknown"]


@pytest.mark.parametrize(
    "kind, broken",
    [
        (Vllm, {"get_metrics": lambda: 500, "get_version": lambda: "<html>"}),
        (Vllm, {"get_v1_models": lambda: {"data": [7, {"id": "llama", "owned_by": "vllm", "max_model_len": 2**40}]}}),
        (SGLang, {"get_model_info": lambda: 500, "get_server_info": lambda: {"page_size": "big", "dp_size": -1}}),
        (StandIn, {"owner": "llamacpp", "get_health": lambda: 200}),
    ],
    ids=["no metrics", "an absurd length", "no information", "no /props"],
)
async def test_optional_facts_do_not_block_readiness(etcd, fleet, kind, broken):
    async with kind(**broken).listening() as engine, sidecar(etcd, engine.url):
        assert (await becomes(fleet, "ready")).model == "llama"


@pytest.mark.parametrize(
    "settings, hint",
    [({"post_v1_embeddings": lambda: 401}, "API_KEY"), ({"get_props": lambda: {"is_sleeping": True}}, "model_type")],
    ids=["no key", "asleep"],
)
async def test_llama_server_says_why_its_type_is_unknown(etcd, fleet, settings, hint):
    engine = StandIn(owner="llamacpp", get_health=lambda: 200, **settings)
    async with engine.listening(), sidecar(etcd, engine.url):
        assert hint in (await becomes(fleet, "ready")).lifecycle.caveats[-1]


async def test_a_card_that_cannot_be_stored_is_named_as_that(etcd, fleet):
    async with Vllm().listening() as engine, sidecar(etcd, engine.url):
        await becomes(fleet, "ready")
        engine.names = ["x" * 1_500_000]
        assert (
            await becomes(fleet, "unhealthy", lambda each: "can't be registered" in each.reason)
        ).lifecycle.finishing
        engine.names = ["llama"]
        await becomes(fleet, "ready")


NO_MODELS = {"get_v1_models": None, "get_health": lambda: 200}


@pytest.mark.parametrize(
    "kind, settings, given, expected",
    [
        (Vllm, {"post_v1_completions": None, "post_v1_embeddings": dict}, {}, "llama Embedding"),
        (SGLang, {"get_model_info": lambda: {"is_generation": False}}, {}, "llama Embedding"),
        (StandIn, {"post_v1_embeddings": dict}, {}, "llama Embedding"),
        (StandIn, NO_MODELS, {"model": "m"}, "m Chat | Completions"),
        (
            StandIn,
            NO_MODELS | {"get_info": lambda: {"model_id": "e5", "model_type": {"reranker": {}}}},
            {},
            "e5 Rerank",
        ),
    ],
    ids=["vLLM", "SGLang", "any", "no list", "text-embeddings-inference"],
)
async def test_name_and_type(etcd, fleet, kind, settings, given, expected):
    async with kind(**settings).listening() as engine, sidecar(etcd, engine.url, **given):
        found = await becomes(fleet, "ready")
        assert f"{found.model} {found.card.model_type}" == expected


@pytest.mark.parametrize("given, hint", [({"model": "m"}, "--probe"), ({"probe": "/up"}, "--model")])
async def test_missing_routes_are_not_health(etcd, fleet, given, hint):
    async with (
        StandIn(get_v1_models=None, get_up=lambda: 200).listening() as engine,
        sidecar(etcd, engine.url, **given),
    ):
        await becomes(fleet, "starting", lambda each: hint in each.reason)


@pytest.mark.parametrize(
    "route, well, unwell, state",
    [("get_health", 200, {"status": "sleeping"}, "paused"), ("get_v1_health_ready", 200, 503, "unhealthy")],
    ids=["LMDeploy", "NIM"],
)
async def test_other_servers_own_checks(etcd, fleet, route, well, unwell, state):
    async with StandIn(**{route: lambda: well}).listening() as engine, sidecar(etcd, engine.url):
        await becomes(fleet, "ready")
        setattr(engine, route, lambda: unwell)
        found = await becomes(fleet, state)
        assert found.lifecycle.finishing == (state == "unhealthy")  # It answers, so it can end its own requests.


def models_of(snapshot):
    return {each.model: each.id for each in snapshot.workers.values()}


async def test_llama_swaps_models_are_workers_of_their_own_from_the_first(etcd, fleet):
    def get_v1_models():
        return {"data": [{"id": name, "owned_by": "llama-swap"} for name in engine.names]}

    async with StandIn(get_v1_models=get_v1_models).listening() as engine, sidecar(etcd, engine.url):
        first = models_of(await until(fleet, lambda s: s.workers and not s.excluded))
        engine.names.insert(0, "qwen")
        both = await until(fleet, lambda s: len(s.workers) == 2)
        assert models_of(both).items() > first.items() and not any(each.aliases for each in both.workers.values())


async def test_each_of_several_models_is_a_worker_and_the_url_covers_them_all(cluster, etcd, fleet):
    async with Ollama(names=[]).listening() as engine:
        async with sidecar(etcd, engine.url):
            await becomes(fleet, "starting", lambda each: "lists no model" in each.reason)
            engine.names = ["a:latest", "embed:1b"]
            first = await until(fleet, lambda s: len(s.workers) == 2 and not s.excluded)
            assert {(w.aliases, w.card.model_type) for w in first.workers.values()} == {
                (("a",), "Chat | Completions"),
                ((), "Embedding"),
            }
            assert len(await cordon(etcd, engine.url, force=True)) == 2
        engine.names.reverse()
        async with sidecar(etcd, engine.url):
            await until(fleet, lambda s: [state_of(each) for each in s.verdicts()] == ["cordoned"] * 2)
            engine.names.append("new:1b")
            await becomes(fleet, "paused", lambda each: "are cordoned" in each.reason)
            await uncordon(etcd, engine.url)
            assert models_of(await live_with(fleet, 3)).items() > models_of(first).items()
            engine.names = ["new:1b"]
            await until(fleet, lambda s: len(s.workers) == 1 and not s.excluded)


@pytest.mark.parametrize("given, aliases", [("b", ("b:latest",)), ("b:latest", ("b",)), ("B", ("b", "b:latest"))])
async def test_a_named_model_is_routable_only_while_ollama_has_it(etcd, fleet, given, aliases):
    async with Ollama(names=["a:latest"]).listening() as engine, sidecar(etcd, engine.url, model=given):
        await becomes(fleet, "starting", lambda each: f"no model {given!r}" in each.reason)
        for _ in range(2):
            engine.names = ["a:latest", "b:latest"]
            found = await becomes(fleet, "ready")
            assert (found.model, found.aliases) == (given, aliases)
            engine.names = ["a:latest"]
            await becomes(fleet, "draining")


async def test_a_name_is_taken_on_trust_where_the_list_may_lack_it(etcd, fleet):
    async with StandIn(owner="llama-swap").listening() as engine, sidecar(etcd, engine.url, model="unlisted"):
        assert (await becomes(fleet, "ready")).model == "unlisted"


async def test_ollamas_models_are_followed_when_a_path_is_probed(etcd, fleet):
    async with Ollama(names=["a"], get_up=lambda: 200).listening() as engine, sidecar(etcd, engine.url, probe="/up"):
        await live_with(fleet, 1)
        engine.names = ["b"]
        await until(fleet, lambda s: models_of(s).keys() == {"b"})


async def test_a_cordon_from_before_the_models_were_known_holds_for_them(etcd, fleet):
    async with Ollama(names=[]).listening() as engine, sidecar(etcd, engine.url):
        await becomes(fleet, "starting")
        await cordon(etcd, engine.url)
        await asked_again(engine, "/v1/models")
        engine.names = ["a", "b"]
        await until(fleet, lambda s: [state_of(each) for each in s.verdicts()].count("paused") == 2)
        await uncordon(etcd, engine.url)
        await until(fleet, lambda s: len(s.workers) == 2 and not s.excluded)


async def test_a_second_model_leaves_the_first_its_id(etcd, fleet):
    engine = StandIn(get_v1_models=lambda: {"data": [{"id": name} for name in engine.names]})
    async with engine.listening(), sidecar(etcd, engine.url):
        first = models_of(await live_with(fleet, 1))
        engine.names = ["other", "llama"]
        assert models_of(await live_with(fleet, 2)).items() > first.items()


async def test_a_redirect_is_followed_only_within_the_engine(etcd, fleet):
    async with StandIn().listening() as other, StandIn(get_health_=lambda: 200).listening() as engine:
        engine.get_health = lambda: web.Response(status=307, headers={"Location": "/health/"})
        async with sidecar(etcd, engine.url):
            await becomes(fleet, "ready")
            engine.get_health = lambda: web.Response(status=302, headers={"Location": f"{other.url}/health"})
            await becomes(fleet, "unhealthy", lambda each: "redirects to another server" in each.reason)
            assert not other.asked


async def test_a_ca_and_a_separate_address_for_health_and_metrics(etcd, fleet, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_ENGINE_API_KEY", "hunter2")
    authority, tls = Authority(tmp_path), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(*authority.issue("engine"))
    async with Vllm(key="hunter2").listening(tls) as engine, Vllm().listening() as monitoring:
        url = f"https://{engine.address}"
        async with sidecar(etcd, url):
            await becomes(fleet, "starting", lambda each: "--ca-file" in each.reason)
        async with sidecar(etcd, url, ca_file=str(authority.cert), probe_url=monitoring.url):
            assert (await becomes(fleet, "ready")).lifecycle.counts_requests
            assert monitoring.asked.keys() == {"/health", "/health_generate", "/metrics", "/metrics/"}
            assert (
                monitoring.asked.keys().isdisjoint(engine.asked) and "Authorization" not in monitoring.request.headers
            )


@pytest.mark.parametrize("given, listed", [("[::]", "[::1]"), ("0.0.0.0", "127.0.0.1")])
async def test_an_address_to_listen_on_becomes_one_of_its_own_kind(etcd, fleet, given, listed):
    async with StandIn(host=listed).listening() as engine, sidecar(etcd, engine.url.replace(listed, given)):
        assert (await becomes(fleet, "ready")).url == engine.url
