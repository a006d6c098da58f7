import json
import os
import pty
import re
import signal
import subprocess

import pytest

from rollbook.cli.main import COMMANDS
from tests.rig.ports import free_port
from tests.rig.processes import Process, children, finish, is_alive, rollbook, run
from tests.rig.programs import BIN
from tests.rig.records import ENDPOINT, card, gone, instance, lifecycle, name, registered, worker, workers, write
from tests.rig.serving import served
from tests.rig.waiting import eventually


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.slow
async def test_each_command_has_help(command):
    assert f"Usage: rollbook {command}" in (await run(command, "--help")).out


@pytest.mark.slow
async def test_ls_for_scripts_and_for_people(cluster, etcd):
    revision = await write(etcd, worker(0x6BAA, taints=["zone=a"]) | worker(0x7C, data_parallel_size=0))
    listing = (await run("ls", "prod", "--json", "--etcd", cluster.endpoints)).json
    ((found,), (excluded,)) = listing["workers"], listing["excluded"]
    assert (listing["revision"], listing["status"], found["runtime_config"]["data_parallel_size"]) == (
        revision,
        "live",
        1,
    )
    expected = {
        "name": name(0x6BAA),
        "id": "6baa",
        "endpoint": ENDPOINT,
        "model": "llama",
        "taints": ["zone=a"],
        "adapters": [],
    }
    assert expected.items() <= found.items()
    assert excluded["name"] == name(0x7C) and "data_parallel_size is 0; it must be 1 to 4096" in excluded["reason"]
    table = (await run("ls", etcd=cluster.endpoints)).out
    assert "zone=a" in table and excluded["reason"] in table and "1 routable, 1 not" in table
    assert (await run("ls", "-w", "taint=zone=b", "--json", etcd=cluster.endpoints)).json["workers"] == []
    async with served(cluster.endpoints) as serving:
        assert (await run("ls", "--json", env={"ROLLBOOK_RELAY": serving.grpc})).json == listing
        assert "--relay" in (await run("ls", "--etcd", serving.grpc, status=3)).err
        assert "plain HTTP server" in (await run("ls", "--relay", serving.http, status=3)).err


@pytest.mark.slow
async def test_text_from_cards_cannot_drive_the_terminal(cluster, etcd):
    await write(etcd, worker(1, model="evil\x1b[2J\nname\u202e", taints=["\x07"]))
    for arguments in (["ls"], ["models"], ["explain", "1"]):
        out = (await run(*arguments, etcd=cluster.endpoints)).out
        assert r"evil\x1b[2J\nname\u202e" in out and not set(out) & set("\x1b\x07\u202e")


@pytest.mark.slow
async def test_explain_finds_a_worker_by_name_id_or_url(cluster, etcd):
    await write(
        etcd, worker(1, "a.b.c") | worker(1, "x.y.z") | instance(2, "a.b.worker_kv_query_source_1") | card(2, "a.b.c")
    )
    async with registered(etcd, 7, labels={"rack": "r1"}) as me:
        for text in (me.name, me.id.upper(), me.id[:4], "http://worker-7:8000/", "worker-7:8000"):
            explained = (await run("explain", text, "--json", etcd=cluster.endpoints)).json
            assert (explained["name"], explained["routable"], explained["card"]["display_name"]) == (
                me.name,
                True,
                "llama",
            )
        assert "rack=r1" in (await run("explain", me.id, etcd=cluster.endpoints)).out
    assert (
        "a.b.c/2 is not routable: it has a model card but no" in (await run("explain", "2", etcd=cluster.endpoints)).out
    )
    assert "a.b.c/1, x.y.z/1" in (await run("explain", "1", etcd=cluster.endpoints, status=4)).err
    assert "no worker" in (await run("explain", "ff", etcd=cluster.endpoints, status=4)).err


async def test_watch_prints_changes_and_keeps_a_file(cluster, etcd, tmp_path):
    target = tmp_path / "fleet.json"
    with rollbook("watch", "--json", etcd=cluster.endpoints) as script:
        with rollbook("watch", "--output", target, etcd=cluster.endpoints) as person:
            await script.says("live")
            await person.says("0 routable")
            inode = target.stat().st_ino
            await write(etcd, worker(1))
            await person.says(f"+ {name(1)} serves llama")
            assert len(json.loads(target.read_text())["workers"]) == 1 and target.stat().st_ino != inode
            await write(etcd, card(1, taints=["a"]))
            await person.says("taints: a")
            await script.says('"taints":["a"]')
            script.signal(signal.SIGINT)
            assert await script.exits() == 0 and os.listdir(tmp_path) == ["fleet.json"]
            assert json.loads(script.out.splitlines()[0])["workers"] == []


@pytest.mark.slow
async def test_wait(cluster, etcd):
    decode = {"worker_type": "decode", "needs": [["prefill"]]}
    await write(etcd, workers([1, 2], fields=decode))
    assert "2 of 3 workers" in (await run("wait", "--min", "3", "--timeout", "2", etcd=cluster.endpoints, status=1)).err
    lacking = await run("wait", "--model", "llama", "--timeout", "2", etcd=cluster.endpoints, status=1)
    assert (
        "decode needs prefill" in lacking.err
        and "decode needs prefill" in (await run("models", etcd=cluster.endpoints)).out
    )
    waiting = rollbook("wait", "prod", "--model", "llama", "--min", "3", "--json", etcd=cluster.endpoints)
    await write(etcd, worker(3, "prod.prefill.generate", fields={"worker_type": "prefill"}))
    assert len((await finish(waiting)).json["workers"]) == 3


@pytest.mark.parametrize(
    "arguments, status, message",
    [
        ("ls", 3, "refused the connection"),
        ("ls a.b.c.d", 2, "the scope 'a.b.c.d'"),
        ("ls -w colour=red", 2, "the condition 'colour=red'"),
        ("ls --etcd http://root:hunter2@127.0.0.1:1", 2, "must not hold credentials"),
        ("ls --etcd 127.0.0.1:port", 2, "not HOST:PORT"),
        ("register --url http://a:1 --probe none", 2, "give --model"),
        ("register --url http://u:hunter2@a:1", 2, "credentials"),
        ("register --url http://a:1 --endpoint a.b", 2, "NAMESPACE.COMPONENT.ENDPOINT"),
        ("register --url http://a:1 --card missing.json", 2, "missing.json: No such file"),
        ("register --url http://a:1 --role boss", 2, "boss"),
        ("register --url http://a:1 --group g --rank 4 --size 4", 2, "rank is 4"),
        ("register --url http://a:1 --taint dynamo.topology/zone=a", 2, "reserved"),
        ("register --model m", 2, "--url"),
        ("serve --grpc 0.0.0.0:0", 2, "needs ROLLBOOK_TOKEN"),
    ],
)
async def test_a_mistake_is_one_clear_line(arguments, status, message):
    env = {"ETCD_STARTUP_CONNECT_TIMEOUT_SECONDS": "0.5"}
    result = await run(*arguments.split(), etcd=f"127.0.0.1:{free_port()}", env=env, status=status)
    assert message in result.err and result.err.count("\n") == 1 and "hunter2" not in result.err and not result.out


@pytest.mark.slow
async def test_emptying_a_model_asks_first(cluster, etcd):
    await write(etcd, worker(1))
    assert "--yes" in (await run("cordon", "1", etcd=cluster.endpoints, status=1)).err
    assert "would be cordoned" in (await run("cordon", "1", "--dry-run", etcd=cluster.endpoints)).out
    for answer, status, marks in [(b"\n", 1, 0), (b"y\n", 0, 1)]:
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        asked = subprocess.run(
            [BIN / "rollbook", "cordon", "1", "--etcd", cluster.endpoints], stdin=terminal, capture_output=True
        )
        os.close(keyboard)
        os.close(terminal)
        assert (asked.returncode, len(cluster.keys("v1/marks/"))) == (status, marks) and b"Go ahead?" in asked.stderr


@pytest.mark.slow
async def test_operator_commands(cluster, etcd):
    async def ok(*arguments, status=0):
        return await run(*arguments, etcd=cluster.endpoints, status=status)

    await write(etcd, workers([1, 2], taints=["own"]))
    await ok("taint", "add", "1", "a", "b")
    await ok("taint", "remove", "1", "a")
    assert [
        each["changed"] for each in (await ok("taint", "add", "-w", "model=llama", "b", "--json")).json["workers"]
    ] == [False, True]
    await ok("taint", "set", "2", "c")
    assert "is the worker" in (await ok("taint", "add", "1", "x", "--scope", "prod", status=2)).err
    assert "own taint" in (await ok("taint", "remove", "1", "own", status=2)).err
    assert [each["taints"] for each in (await ok("ls", "--json")).json["workers"]] == [["b", "own"], ["c", "own"]]
    assert "it may still be busy" in (await ok("drain", "1", "--reason", "fan", status=5)).out
    assert "fan" in (await ok("marks", "ls")).out
    await ok("uncordon", "1")
    await ok("marks", "clear", "--scope", "prod")
    assert (await ok("marks", "ls", "--json")).json == {"marks": []} and "2 routable" in (await ok("ls")).out


async def test_ls_and_explain_show_a_group_and_what_it_lacks(cluster, etcd):
    for rank in range(4):
        await write(etcd, worker(rank, max_num_seqs=8) | lifecycle(rank, group={"name": "g", "rank": rank, "size": 4}))
    place = {"name": "g", "rank": 2, "size": 4}
    await write(etcd, gone(instance(2)) | lifecycle(2, state="unhealthy", url="http://node-7", group=place))
    for arguments in (["ls"], ["explain", "0"]):
        out = (await run(*arguments, etcd=cluster.endpoints)).out
        assert "3 of 4: rank 2 on node-7 is unhealthy" in out and "24 seqs" in out


@pytest.mark.slow
async def test_dev_runs_an_etcd_until_it_is_stopped():
    with rollbook("dev", "--port", port := free_port(), env={"ETCD_AUTH_USERNAME": "for another cluster"}) as dev:
        await run("ls", etcd=await dev.says("export ETCD_ENDPOINTS="))
        assert "in use" in (await run("dev", "--port", port, status=1)).err
        (etcd,) = children(dev.pid)
        dev.signal(signal.SIGTERM)
        assert await dev.exits() == 0 and not is_alive(etcd)


@pytest.mark.slow
async def test_the_demo_ends_by_itself_and_leaves_nothing(tmp_path):
    with Process(BIN / "rollbook", "demo", cwd=tmp_path, env={"TMPDIR": str(tmp_path)}) as demo:
        await demo.says("SIGKILL")
        started = children(demo.pid)
        await demo.says("The request ends")
        started += children(demo.pid)
        assert await demo.exits() == 0 and started
        assert "- demo.llama.generate/c3 left" in demo.out and "over gRPC" in demo.out and "1 routable" in demo.out
        assert "(has a request there)" in demo.out and "is cordoned; idle" in demo.out and not demo.err
        assert demo.out.count("and is back") == 3 and re.search(r"\([1-9][\d,]* requests in .*, 0 lost\)", demo.out)
    await eventually(lambda: not any(map(is_alive, started)))
    assert os.listdir(tmp_path) == []
