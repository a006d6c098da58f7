import pytest

from rollbook.discovery.sidecar.lifecycle import Progress, Standing


def follow(script):
    """The state after each `signal@time`."""
    standing, states = Standing(), []
    for step in script.split():
        signal, _, now = step.partition("@")
        standing = standing.after(signal, signal, float(now or 0))
        states.append(standing.state)
    return " ".join(states)


@pytest.mark.parametrize(
    "script, states",
    [
        ("dead loading failing ok", "starting starting starting ready"),
        ("ok asleep ok", "ready paused ready"),
        ("ok failing ok loading ok", "ready ready ready ready ready"),
        ("ok failing failing ok", "ready ready unhealthy ready"),
        ("ok loading loading ok loading loading ok", "ready ready starting ready ready starting unhealthy"),
        ("stop ok", "draining draining"),
        ("ok dead loading ok", "ready gone starting ready"),
        ("ok stop ok asleep failing dead ok", "ready draining draining draining draining gone gone"),
        ("ok hung ok hung ok@1 ok@2 ok@3", "ready unhealthy ready unhealthy unhealthy unhealthy ready"),
        ("ok dead ok dead ok@1 failing@2 ok@3 ok@5", "ready gone ready gone unhealthy unhealthy unhealthy ready"),
        (
            "ok dead ok dead ok@0 ok@2 dead@3 ok@4 ok@7 ok@8",
            "ready gone ready gone unhealthy ready gone unhealthy unhealthy ready",
        ),
        ("ok dead ok ok@121 dead@122 ok@123", "ready gone ready ready gone ready"),
    ],
)
def test_transitions_and_damping(script, states):
    assert follow(script) == states


def test_only_an_engine_with_work_and_no_progress_is_stuck():
    stuck = Progress().after(5, running=1, now=0).after(5, running=1, now=30)
    assert stuck.stuck_for(30) == 30
    assert stuck.after(6, running=1, now=31).stuck_for(31) == 0
    assert stuck.after(5, running=0, now=31).after(5, running=1, now=90).stuck_for(90) == 0
    assert Progress().after(None, running=1, now=0).stuck_for(90) == 0
