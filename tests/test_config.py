import json
import subprocess
import sys

import jsonschema
import pytest
import yaml

from rollbook.discovery import InvalidInput
from rollbook.discovery.sidecar import WorkerSpec, read_card_file, read_config_file
from tests.rig.processes import run

FILES = {
    "toml": 'endpoint = "prod.llama.generate"\n[card.runtime_config]\nmax_num_seqs = 8\n'
    '[[workers]]\nurl = "http://a:1"\n[[workers]]\nurl = "http://b:1"\ntaints = ["zöne=b"]\n',
    "yaml": "endpoint: prod.llama.generate\ncard: {runtime_config: {max_num_seqs: 8}}\n"
    "workers:\n- url: http://a:1\n- url: http://b:1\n  taints: [zöne=b]\n",
    "json": '{"endpoint": "prod.llama.generate", "card": {"runtime_config": {"max_num_seqs": 8}},\n'
    '"workers": [{"url": "http://a:1"}, {"url": "http://b:1", "taints": ["zöne=b"]}]}\n',
}


@pytest.mark.parametrize("suffix", FILES)
@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_every_format_gives_the_same_workers(tmp_path, suffix, encoding, newline):
    (path := tmp_path / f"workers.{suffix}").write_text(FILES[suffix], encoding=encoding, newline=newline)
    first, second = read_config_file(path, {"model": "flag"})
    card = second.card_from({"display_name": "engine", "runtime_config": {"max_num_seqs": 1, "total_kv_blocks": 2}})
    assert (first.url, second.endpoint, card.name) == ("http://a:1", "prod.llama.generate", "flag")
    config = card.runtime_config
    assert (config.max_num_seqs, config.total_kv_blocks, config.taints) == (8, 2, {"zöne=b"})


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.toml", b'ulr = "x"', "ulr: unknown field; did you mean 'url'"),
        (
            "a.yaml",
            b"card: {runtime_config: {max_num_seq: 1}}",
            "card.runtime_config.max_num_seq: unknown field; did you mean 'max_num_seqs'",
        ),
        ("a.yaml", b"card: {max_num_seqs: 1}", "belongs under runtime_config"),
        ("a.yaml", b"workers: [{url: a}, {ttl: soon}]", "workers[1].ttl: it should be a valid number"),
        ("a.yaml", b"group: {name: g, rank: 0, parallel: {pd: 2}}", "group.parallel.pd"),
        ("a.yaml", b"model: 3.10", "model: it should be text; put it in quotes"),
        ("a.yaml", b"rank: 3", "belongs under group"),
        ("a.yaml", b"ttl: true", "ttl"),
        ("a.yaml", b"weight: 0", "to send a worker nothing, cordon it"),
        ("a.yaml", b"1: a", "1"),
        ("a.yaml", b"labels: {1: a}", "labels"),
        ("a.yaml", b"workers: []", "1 to 1000"),
        ("a.yaml", b"workers: [{url: 'http://a'}, {url: 'http://a'}]", "workers[1]: two workers"),
        ("a.yaml", b"url: http://a..b", "url: 'a..b' is not a host name"),
        ("a.yaml", b"url: [hunter2]", "url"),
        ("a.yaml", b"card: {name: a, display_name: b}", "not both"),
        ("a.yaml", b"card: &a {user_data: *a}", "alias of itself"),
        ("a.yaml", b"url: a\nurl: b", "'url' is given twice"),
        ("a.json", b'{"url": "a", "url": "b"}', "'url' is given twice"),
        ("a.yaml", b"url: 'hunter2\nb", "line 1"),
        ("a.json", b"[]", "table of fields"),
        ("a.json", b'{"url": "a",\n,}', "line 2"),
        ("a.json", b"[" * 100_000, "nested"),
        ("a.json", "{}".encode("utf-16"), "save it as UTF-8"),
        ("a.ini", b"", "must end in"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidInput) as refusal:
        read_config_file(path)
    assert message in str(refusal.value) and name in str(refusal.value) and "hunter2" not in str(refusal.value)


def test_a_card_file_takes_either_name(tmp_path):
    for field in ("name", "display_name"):
        (path := tmp_path / "card.toml").write_text(f'{field} = "llama"')
        assert read_card_file(path) == {"display_name": "llama"}


def test_a_context_length_overrides_the_engines_in_both_places():
    told = {"display_name": "m", "context_length": 8, "runtime_config": {"context_length": 8}}
    card = WorkerSpec(card={"context_length": 100}).card_from(told)
    assert card.context_length == card.runtime_config.context_length == 100


def test_one_url_cannot_stand_for_several_workers(tmp_path):
    (path := tmp_path / "workers.toml").write_text(FILES["toml"])
    with pytest.raises(InvalidInput, match="one url"):
        read_config_file(path, {"url": "http://c:1"})


SIX_MISTAKES = """
endpoint: prod
hang_timeout: -1
group: {name: g, size: 2}
workers:
  - {url: "http://a:1", group: {rank: 0}, card: {context_length: long}}
  - {url: "b:1", group: {rank: 2}, role: prefil}
"""


async def test_every_mistake_is_told_at_once_with_its_place(tmp_path):
    (path := tmp_path / "a.yaml").write_text(SIX_MISTAKES)
    with pytest.raises(InvalidInput) as refusal:
        read_config_file(path)
    assert sorted(line.split(": ")[1] for line in str(refusal.value).splitlines()) == [
        *("endpoint", "hang_timeout", "workers[0].card.context_length"),
        *("workers[1].group", "workers[1].role", "workers[1].url"),
    ]


def test_a_file_may_leave_tables_to_be_completed_and_values_to_be_overridden(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "ttl: soon\ngroup: {name: g, size: 2}\ncard: {runtime_config: {disaggregated_endpoint: {note: x}}}\n"
        "workers: [{url: 'http://a:1', group: {rank: 1}, <<: &common {probe_interval: 1}}]"
    )
    (spec,) = read_config_file(path, {"ttl": 5.0})
    assert (spec.ttl, spec.group.rank, spec.group.size, spec.probe_interval) == (5, 1, 2, 1)
    with pytest.raises(InvalidInput, match="the command line's ttl"):
        read_config_file(path, {"ttl": -5.0})


@pytest.mark.parametrize("level", ["[{0}, {0}, {0}, {0}, {0}]", "{{<<: [{0}, {0}, {0}, {0}, {0}]}}"])
@pytest.mark.parametrize("read", [read_card_file, read_config_file])
def test_nested_anchors_are_refused(tmp_path, read, level):
    levels = "".join(f"  a{n + 1}: &a{n + 1} {level.format(f'*a{n}')}\n" for n in range(14))
    (path := tmp_path / "a.yaml").write_text("user_data:\n  a0: &a0 {a: b}\n" + levels)
    with pytest.raises(InvalidInput, match="expand to more than 32 MiB"):
        read(path)


@pytest.mark.slow
async def test_the_schemas_take_what_rollbook_takes():
    config, card = [jsonschema.Draft202012Validator((await run("schema", kind)).json) for kind in ("config", "card")]
    config.validate(json.loads(FILES["json"]))
    card.validate({"name": "llama", "runtime_config": {"max_num_seqs": 256}})
    faults = {error.json_path for error in config.iter_errors(yaml.safe_load(SIX_MISTAKES))}
    assert faults == {"$.hang_timeout", "$.workers[0].card.context_length", "$.workers[1].role"}
    assert not card.is_valid({"max_num_seqs": 256})


@pytest.mark.slow
def test_a_sidecar_with_no_file_loads_nothing_heavy():
    code = """
import sys, rollbook.cli.commands.register as command
command.worker_spec({"url": "http://a:1"})
assert not sys.modules.keys() & {"pydantic", "aiohttp", "rollbook.watchers"}
"""
    subprocess.run([sys.executable, "-c", code], check=True)
