"""`doctor`."""

from collections import Counter

from rollbook.discovery.etcd import Settings
from rollbook.watchers.control.doctor import diagnose

from ..options import EtcdOption, JsonOption
from ..output import print_json, print_table
from ..runner import FAILED, command

_MOST_OF_A_KIND = 10


@command()
async def doctor(json: JsonOption = False, etcd: EtcdOption = None) -> int:
    """Check each endpoint, quorum, credentials, alarms, quota, compaction, versions and the records.

    Exits with 1 if any finding is an error.
    """
    findings = await diagnose(Settings.resolve(etcd))
    ok = all(finding.level != "error" for finding in findings)
    if json:
        print_json({"ok": ok, "findings": [finding._asdict() for finding in findings]})
    else:
        rows: list[tuple[str, str, str]] = []
        seen = Counter[str]()
        for level, check, message, advice in findings:
            seen[check] += 1
            if seen[check] <= _MOST_OF_A_KIND:
                rows.append((level, check, message))
                rows += [(" ", " ", f"-> {advice}")] if advice else []
        more = ((check, count - _MOST_OF_A_KIND) for check, count in seen.items() if count > _MOST_OF_A_KIND)
        print_table((), [*rows, *((" ", check, f"and {count} more; --json lists all") for check, count in more)])
    return 0 if ok else FAILED
