"""Real Dynamo, in its own environment."""

import json
from itertools import count

from .processes import Process
from .programs import dynamo_python


def dynamo_env(endpoints):
    hosts = dict.fromkeys(("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST"), "127.0.0.1")
    return hosts | {"ETCD_ENDPOINTS": f"http://{endpoints}", "DYN_LOG": "warn", "HF_HUB_OFFLINE": "1"}


class Dynamo(Process):
    """`tests/programs/dynamo_node.py`, whose methods are called through its input."""

    def __init__(self, endpoints, endpoint, env=None):
        env = dynamo_env(endpoints) | (env or {})
        super().__init__(dynamo_python(), "tests/programs/dynamo_node.py", endpoint, env=env)
        self._calls = count()

    async def ask(self, method, **arguments):
        self.tell(json.dumps([number := next(self._calls), method, arguments]))
        return json.loads(await self.says(f"answer {number}:"))
