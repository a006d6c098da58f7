"""For each line, asks `xds:///MODEL` 200 times who it is, and prints the counts."""

import json
import sys
from collections import Counter

import grpc

with grpc.insecure_channel(f"xds:///{sys.argv[1]}") as channel:
    who = channel.unary_unary("/test.Engine/Who")
    for line in sys.stdin:
        answers = Counter(who(b"", timeout=30, wait_for_ready=True).decode() for _ in range(200))
        print(line.strip(), json.dumps(answers), flush=True)
