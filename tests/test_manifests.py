import json

import pytest

from rollbook.discovery import InvalidInput
from rollbook.watchers import Selector, watch
from rollbook.watchers.control.manifests import apply, read_manifest_file
from rollbook.watchers.routing import models
from tests.rig.processes import run
from tests.rig.records import joined, manifest, record, stored, worker, workers, write
from tests.rig.waiting import until
from tests.test_groups import WHOLE

FILE = """
namespace: prod
models:
  - name: Org/llama
    min_ready: 2
    splits:
      - {where: [label=version=v2], percent: 5}
  - name: "3.10"
"""


def declared(tmp_path, text):
    (path := tmp_path / "models.yaml").write_text(text)
    return read_manifest_file(path)


async def test_apply_shows_a_diff_and_what_is_stored_prints_back(cluster, etcd, tmp_path):
    async def rollbook(*arguments):
        return (await run(*arguments, etcd=cluster.endpoints)).out

    (path := tmp_path / "models.yaml").write_text(FILE)
    revision = await write(etcd, manifest("old") | manifest("Org/llama", later=[1]) | manifest("other", "test"))
    assert (await rollbook("apply", path, "--dry-run")).splitlines() == [
        "+ 3.10: min_ready 1",
        "- Org/llama: min_ready 1",
        "+ Org/llama: min_ready 2, 5% to label=version=v2",
        "  old is not in the file; --prune would remove it",
        "prod: 1 added, 1 changed, 1 kept; nothing was written, since this is a dry run",
    ]
    assert cluster.revision() == revision and "- old" in await rollbook("apply", path, "--prune")
    now = await stored(etcd)
    assert len(now) == 3 and json.loads(now[b"v1/manifests/prod/Org/llama"])["later"] == [1]
    printed = declared(tmp_path, await rollbook("manifests", "prod/"))
    assert all(each.before == each.after for each in await apply(etcd, printed, prune=True))
    assert cluster.revision() == revision + 1 and "0 of 2 workers" in await rollbook("models")


async def test_a_thousand_models_are_stored_at_one_revision_and_reach_every_scope(etcd, tmp_path):
    text = "namespace: prod\nmodels:\n" + "".join(f"- name: m{number}\n" for number in range(1000))
    async with watch(etcd, "prod.llama", Selector(role="decode")) as fleet, watch(etcd, "test") as other:
        seen = record(fleet)
        await apply(etcd, declared(tmp_path, text))
        await until(fleet, lambda s: len(s.manifests) == 1000)
        assert {len(each.manifests) for each in seen} <= {0, 1000} and not other.current.manifests
        assert models(fleet.current) == []  # Their workers may only be out of this view's sight.


def test_a_declared_model_is_listed_and_says_when_it_is_short():
    snapshot = joined(WHOLE | worker(7) | manifest(min_ready=3) | manifest("parked") | workers([8], model="other"))
    assert [(each.name, each.ready, each.min_ready, each.below_minimum) for each in models(snapshot)] == [
        ("llama", True, 3, ("below its minimum: 2 of 3 aggregated workers",)),
        ("other", True, None, ()),
        ("parked", False, 1, ("below its minimum: 0 of 1 workers",)),
    ]
    assert [each.name for each in models(snapshot, Selector(model="parked"))] == ["parked"]


@pytest.mark.parametrize(
    "models, message",
    [
        ("[{name: a, minready: 2}, {name: 3.10}]", "(?s)did you mean 'min_ready'.*put it in quotes"),
        ("[{name: a}, {name: a}]", r"models\[1\].name: 'a' is declared twice"),
        ("[{name: ' a'}]", "unpadded"),
        ("[{name: a, min_ready: -1}]", "min_ready"),
        ("[{name: a, splits: [{where: [version=v2], percent: 5}]}]", r"splits\[0\].where: the condition 'version=v2'"),
        ("[{name: a, splits: [{where: [], percent: 5}]}]", "where"),
        ("[{name: a, splits: [{where: [taint=a], percent: 60}, {where: [taint=b], percent: 60}]}]", "120%"),
    ],
)
def test_a_mistake_is_named(tmp_path, models, message):
    with pytest.raises(InvalidInput, match=message):
        declared(tmp_path, f"namespace: prod\nmodels: {models}")
