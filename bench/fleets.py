"""Fleets to measure on. A card is about 1.6 kB, with the fields that a Dynamo worker writes."""

import hashlib
import os
from contextlib import asynccontextmanager

from rollbook.discovery import connect
from tests.rig import records
from tests.rig.cluster import Cluster

ENDPOINT = "bench.backend.generate"
FIRST_ID = 0x13B0A2D4FF000000


def _file(name):
    return {
        "path": f"/models/x/{name}",
        "checksum": f"blake3:{hashlib.sha256(name.encode()).hexdigest()}",
        "size": 3764,
    }


_FIELDS = {
    "source_path": "/models/x",
    "model_info": {"hf_config_json": _file("config.json")},
    "tokenizer": {"hf_tokenizer_json": _file("tokenizer.json")},
    "prompt_formatter": {"hf_tokenizer_config_json": _file("tokenizer_config.json")},
    "gen_config": {"hf_generation_config_json": _file("generation_config.json")},
    "architectural_max_context_length": 8192,
    "context_length": 8192,
    "needs": [],
    "media_decoder": None,
    "media_fetcher": None,
}
_CONFIG = {
    "total_kv_blocks": 8192,
    "max_num_seqs": 256,
    "max_num_batched_tokens": 8192,
    "tool_call_parser": None,
    "reasoning_parser": None,
    "tool_call_arguments_format": "json_string",
    "structural_tag_mode": "off",
    "structural_tag_scope": "auto",
    "structural_tag_schema": "auto",
    "exclude_tools_when_tool_choice_none": True,
    "data_parallel_start_rank": 0,
    "data_parallel_size": 1,
    "enable_local_indexer": True,
    "enable_eagle": False,
    "runtime_data": {"engine": "vllm"},
    "taints": ["pool=blue"],
}


def card(number, endpoint=ENDPOINT, fields=None, distinct=True, adapter=None, **config):
    """By default every worker's card is different, so that none is parsed only once."""
    own = {"stable_routing_id": f"pod-{number}"} if distinct else {}
    return records.card(
        FIRST_ID + number, endpoint, fields=_FIELDS | (fields or {}), adapter=adapter, **_CONFIG | own | config
    )


def worker(number, endpoint=ENDPOINT, transport=None, **options):
    return records.instance(FIRST_ID + number, endpoint, transport) | card(number, endpoint, **options)


def fleet(size, make=worker):
    return {key: value for number in range(size) for key, value in make(number).items()}


def etcd_cluster(**options):
    """With etcd's defaults, on disk. BENCH_ETCD picks 3.4 or 3.5."""
    return Cluster(os.environ.get("BENCH_ETCD", "3.5"), quick=False, **options)


@asynccontextmanager
async def stocked(stock):
    with etcd_cluster() as cluster:
        async with connect(cluster.endpoints) as etcd:
            if stock:
                await records.write(etcd, stock)
            yield cluster, etcd
