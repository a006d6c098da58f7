"""A model's last engine is killed, and each way of asking gives the cause."""

import json
import os
import signal
from contextlib import suppress

import aiohttp
import pytest
from playwright.async_api import expect

from rollbook.watchers import watch
from tests.rig.browser import browsing
from tests.rig.llama import Llama
from tests.rig.ports import free_port
from tests.rig.processes import Process, children, finish, rollbook, run
from tests.rig.programs import ROOT, conda, first_release, promtool
from tests.rig.records import worker, write
from tests.rig.serving import served
from tests.rig.waiting import eventually, live_with

pytestmark = pytest.mark.interop

RULES = ROOT / "deploy/prometheus/rules.yml"


async def test_the_rules_pass_promtool():
    await finish(Process(promtool(), "check", "rules", "--lint-fatal", RULES))
    await finish(Process(promtool(), "test", "rules", RULES.with_name("rules_test.yml")))


async def test_the_cause_of_a_dead_model_is_found_in_every_way(cluster, etcd, model, tmp_path):
    llama, address = Llama(model, "--alias", "tiny"), f"127.0.0.1:{free_port()}"

    async def firing():
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", f"http://{address}/api/v1/alerts", raise_for_status=True) as response:
                return [each for each in (await response.json())["data"]["alerts"] if each["state"] == "firing"]
        return []

    await write(etcd, worker(1))
    async with served(cluster.endpoints) as serving, watch(etcd) as fleet:
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(RULES)],
            "scrape_configs": [{"job_name": "rollbook", "static_configs": [{"targets": [serving.http]}]}],
        }
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        with Process(conda("prometheus"), f"--web.listen-address={address}", cwd=tmp_path):
            with rollbook("register", "--url", llama.url, "--", *llama.command, etcd=cluster.endpoints) as sidecar:
                await live_with(fleet, 2)
                await run("models", "--check", etcd=cluster.endpoints)
                os.kill(children(sidecar.pid)[0], signal.SIGKILL)
                assert await sidecar.exits() == 137

            for arguments in (["explain", f"{llama.url}/v1"], ["ls"], ["ls", "-w", "model=tiny"]):
                out = (await run(*arguments, etcd=cluster.endpoints)).out
                assert "exit status 137 (SIGKILL)" in out and "tiny" in out and llama.url in out
            assert "1 of 2 ready" in (await run("models", "--check", etcd=cluster.endpoints, status=1)).out

            lines = (await run("events", "--model", "tiny", "--json", "--relay", serving.grpc)).out.splitlines()
            (crash,) = (each for each in map(json.loads, lines) if each["kind"] in ("crash", "stop", "lost", "left"))
            assert (crash["kind"], crash["exit_status"], crash["url"]) == ("crash", 137, llama.url)

            async with browsing() as window:
                await (page := await window.new_page()).goto(f"http://{serving.http}/")
                await expect(page.locator("h1")).to_have_text("1 of 2 models is down")
                await expect(problem := page.locator(".problem")).to_be_in_viewport(ratio=1)
                for text in ("tiny", "exit status 137 (SIGKILL)", llama.url):
                    await expect(problem).to_contain_text(text)
                await expect(problem.locator(".when time")).to_be_visible()
                await problem.locator("a.worker").click()
                await expect(page.locator("dialog .event", has_text="crash").first).to_contain_text("exit status 137")

            (alert,) = await eventually(firing, timeout=90)
            assert (alert["labels"]["alertname"], alert["labels"]["model"]) == ("RollbookModelDown", "tiny")
            assert f"{llama.url}: gone, after exit status 137" in alert["annotations"]["description"]


async def test_the_first_release_reads_last_words_as_a_gone_worker_and_takes_their_place(cluster, etcd):
    def old(*arguments):
        return Process(first_release() / "rollbook", *arguments, env={"ETCD_ENDPOINTS": cluster.endpoints})

    register = "register", "--url", "http://worker-1:8000", "--model", "m", "--probe", "none"
    await run(*register, "--", "sh", "-c", "exit 3", etcd=cluster.endpoints, status=3)
    (left,) = (await finish(old("ls", "--json"))).json["excluded"]
    assert (left["state"], left["reason"]) == ("gone", "its engine crashed with exit status 3")
    assert all(each["level"] == "ok" for each in (await finish(old("doctor", "--json"))).json["findings"][-1:])
    async with served(cluster.endpoints) as serving, watch(etcd) as fleet:
        assert "exit status 3" in (await finish(old("ls", "--relay", serving.grpc))).out
        with old(*register):
            assert not (await live_with(fleet, 1)).excluded
