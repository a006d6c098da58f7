import pytest

from rollbook.discovery.sidecar.lifecycle import Standing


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
        ("ok asleep hung ok", "ready paused paused ready"),
        ("ok exited ok launched dead ok", "ready gone gone starting starting ready"),
        ("ok stop exited launched", "ready draining gone gone"),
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


def test_only_an_engine_that_had_requests_may_finish_them():
    ready = Standing().after("ok", "", 0)
    closed = ready.after("dead", "", 5, may_finish=True).after("dead", "", 9, may_finish=True)
    assert (closed.state, closed.finishing_since) == ("gone", 5)
    assert not closed.after("dead", "", 10).after("dead", "", 11, may_finish=True).may_have_requests
    assert not Standing().after("loading", "", 0, may_finish=True).may_have_requests
