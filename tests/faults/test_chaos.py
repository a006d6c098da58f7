import pytest

from rollbook.discovery.frontends import roll
from rollbook.watchers.serve.read_calls import ReadCalls
from rollbook.watchers.sources.mirror import Mirror, Phase
from rollbook.watchers.sources.subscription import Subscription
from tests import chaos as run
from tests.chaos import FAULTS, Report, chaos
from tests.chaos_processes import MOST_DRIFT_MIB

pytestmark = pytest.mark.slow


async def test_a_round_of_every_fault(version):
    report = await chaos(seconds=1, seed=1, version=version)
    assert report.violations == report.backwards == [] and report.checked > 200 and set(report.faults) == set(FAULTS)
    assert report.late == [] and report.drains["idle"] > 0 and report.requests > 200
    assert report.ended == [] and report.commands["by_library", "done"] and report.commands["by_grpc", "done"]
    assert all(len(report.resident_mib[each]) > 5 for each in ("serve", "sidecar", "pools"))


def test_the_run_tells_a_leak_from_a_warm_up_and_a_spike():
    leak, warm_up = [50 + step / 50 for step in range(600)], [50 + min(step, 200) / 10 for step in range(600)]
    report = Report(resident_mib={"leak": leak, "warm-up": warm_up, "spike": [50] * 590 + [90] * 10})
    report.judge_memory(report.resident_mib, MOST_DRIFT_MIB)
    assert report.has() and report.drifts == ["leak grew by 4.0 MiB"]


async def test_the_run_catches_a_watcher_that_does_not_list_again(monkeypatch):
    list_again = Mirror._list

    async def carry_on_without_listing(self, link, cause):
        if cause != "reconnect":
            return await list_again(self, link, cause)
        self._enter(Phase.FOLLOWING)
        return self._publish(self._applied)

    monkeypatch.setattr(Mirror, "_list", carry_on_without_listing)
    monkeypatch.setattr(run, "FAULTS", ("cut",))
    assert (await chaos(seconds=60, seed=1, version="3.4", in_full=False, stop_at=["violations"])).violations


async def test_the_run_catches_a_client_that_believes_any_relay(monkeypatch):
    async def at_once(*_):
        return True

    monkeypatch.setattr(ReadCalls, "_has_nothing_older", at_once)
    monkeypatch.setattr(Subscription, "_judge", lambda *_: "unknown")
    monkeypatch.setattr(run, "FAULTS", ("relay_behind",))
    assert (await chaos(seconds=60, seed=1, version="3.4", in_full=False, stop_at=["backwards"])).backwards


async def test_the_run_catches_a_drain_that_believes_an_old_report(monkeypatch):
    rule = roll.who_may_send
    monkeypatch.setattr(roll, "who_may_send", lambda leaving, *rest: rule(leaving._replace(revision=0), *rest))
    monkeypatch.setattr(run, "FAULTS", ("freeze_link",))
    monkeypatch.setattr(run, "REGISTRATIONS", 24)
    assert (await chaos(seconds=60, seed=1, version="3.4", in_full=False, stop_at=["late"])).late
