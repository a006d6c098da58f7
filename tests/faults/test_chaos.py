from rollbook.watchers.sources.mirror import Mirror
from tests.chaos import FAULTS, chaos


async def test_a_round_of_every_fault(version):
    report = await chaos(seconds=1, seed=1, version=version)
    assert report.violations == [] and report.checked > 200 and set(report.faults) == set(FAULTS)


async def test_the_run_catches_a_planted_bug(monkeypatch):
    list_again = Mirror._list

    async def carry_on_without_listing(self, link, cause):
        if cause != "reconnect":
            return await list_again(self, link, cause)
        self._backlog = None
        return self.view.publish(self._revision)

    monkeypatch.setattr(Mirror, "_list", carry_on_without_listing)
    assert (await chaos(seconds=1, seed=1, version="3.4")).violations
