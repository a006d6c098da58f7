import pytest

from rollbook.discovery import InvalidInput
from rollbook.discovery.sidecar import WorkerSpec, read_card_file, read_config_file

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
        ("a.toml", b'ulr = "x"', "unknown field 'ulr'; did you mean 'url'"),
        (
            "a.yaml",
            b"card: {runtime_config: {max_num_seq: 1}}",
            "'runtime_config.max_num_seq'; did you mean 'max_num_seqs'",
        ),
        ("a.yaml", b"card: {max_num_seqs: 1}", "belongs under runtime_config"),
        ("a.yaml", b"workers: [{url: a}, {ttl: soon}]", "worker 2: Expected `float | null`, got `str` - at `ttl`"),
        ("a.yaml", b"group: {name: g, rank: 0, parallel: {pd: 2}}", "group.parallel.pd"),
        ("a.yaml", b"model: 3.10", "model"),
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
