"""The example gateway, on the relay that `ROLLBOOK_RELAY` names in place of etcd."""

import runpy

from rollbook import discovery, watchers

discovery.connect = watchers.connect_relay
runpy.run_path("examples/gateway.py", run_name="__main__")
