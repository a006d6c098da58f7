"""What etcd held at each revision, replayed from the events that etcdctl reads."""

import json
from base64 import b64decode
from pathlib import Path

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream
from rpds import HashTrieMap

from . import programs
from .records import stored

_DELETE = 1


class History:
    """Of one etcd, from its empty start. What it has read outlasts a compaction."""

    def __init__(self, cluster, etcd):
        self.head, self.records = 1, {1: HashTrieMap()}
        self._cluster, self._etcd = cluster, etcd

    async def catch_up(self):
        head = await self._etcd.attempt(lambda link: link.revision(b"v1/"), timeout=60)
        if head > self.head:
            with anyio.fail_after(60):
                await self._replay_to(head)
        assert dict(self.records[head].items()) == await stored(self._etcd, head), "the replay has gone wrong"

    async def _replay_to(self, head):
        etcdctl = Path(programs.etcd("3.4")).with_name("etcdctl")
        flags = f"--endpoints={self._cluster.endpoints}", f"--rev={self.head + 1}", "--write-out=json"
        async with await anyio.open_process([etcdctl, "watch", "--prefix", "v1/", *flags]) as process:
            replies = BufferedByteReceiveStream(process.stdout)
            try:
                while self.head < head:
                    for event in json.loads(await replies.receive_until(b"\n", 1 << 30))["Events"]:
                        self._apply(event)
            finally:
                process.kill()

    def _apply(self, event):
        kv, before = event["kv"], self.records[self.head]
        key, value, self.head = b64decode(kv["key"]), b64decode(kv.get("value", "")), kv["mod_revision"]
        self.records[self.head] = before.remove(key) if event.get("type") == _DELETE else before.insert(key, value)
