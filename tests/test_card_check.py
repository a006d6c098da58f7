"""A card's verdict must not depend on which card was checked before it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict

from rollbook.discovery import InvalidInput
from rollbook.discovery.format import card_check
from rollbook.discovery.format.card_check import check_card

REQUIRED = '"display_name":"m","slug":"m","kv_cache_block_size":0,"migration_limit":0,"model_type":"","model_input":""'
# CONFIG marks the places that hold what looks like a runtime config.
LAYOUTS = [
    '"runtime_config":CONFIG',
    '"runtime_config" : CONFIG , "aliases":["a"]',
    '"user_data":{"runtime_config":CONFIG},"runtime_config":CONFIG',
    '"runtime_config":CONFIG,"user_data":CONFIG',
    '"runtime_config":CONFIG,"runtime_config":CONFIG',
    '"user_data":{"runtime_config":CONFIG},"runtime\\u005fconfig":CONFIG',
    '"user_data":{"runtime_config":CONFIG}',
    f'"runtime_config":CONFIG,"user_data":{[[]] * 130}',
]
CONFIGS = [
    *("{}", '{"taints":["a"]}', '{"taints":["b"]}', "", "null", "{", '{"taints":7}', '{"data_parallel_size":0}'),
    *('{},"lora":{"name":"x"}', '{},"slug":"?"', '{"runtime_data":{"x":1e999}}', '{"later":1e999}'),
    *(f'{{"later":{"[" * depth}{"]" * depth}}}' for depth in (118, 119, 2000)),
]


def card(layout, *configs):
    for config in configs:
        layout = layout.replace("CONFIG", config, 1)
    return f"{{{REQUIRED},{layout}}}".encode()


def verdict(text):
    try:
        fields, config = check_card(text)
    except InvalidInput as error:
        return str(error)
    return asdict(fields) | {"runtime_config": asdict(config)}


def verdict_alone(text):
    card_check._precedent = None
    return verdict(text)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_config_in_a_layout_after_every_valid_one(layout):
    cards = [card(layout, first, second) for first in CONFIGS for second in CONFIGS[:3]]
    cards += [card(layout, first, second) for first in CONFIGS[:3] for second in CONFIGS]
    alone = {each: verdict_alone(each) for each in cards}
    for earlier in (each for each in alone if isinstance(alone[each], dict)):
        for later in alone:
            verdict_alone(earlier)
            assert verdict(later) == alone[later]


@settings(max_examples=300)
@given(st.sampled_from(LAYOUTS), st.data())
def test_a_card_with_any_bytes_replaced(layout, data):
    earlier = card(layout, '{"taints":["a"]}', '{"max_num_seqs":8}')
    start = data.draw(st.integers(len(REQUIRED) - 8, len(earlier)))
    patch = data.draw(st.lists(st.sampled_from(b'{}[]",: 1a\xff'), max_size=3).map(bytes))
    later = earlier[:start] + patch + earlier[start + data.draw(st.integers(0, 3)) :]
    alone = verdict_alone(later)
    verdict_alone(earlier)
    assert verdict(later) == alone


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_of_a_replicas_card_only_the_runtime_config_is_read(separators):
    cards = (json.loads(card(LAYOUTS[1], config)) for config in CONFIGS[1:3])
    (first, _), (second, config) = (check_card(json.dumps(each, separators=separators).encode()) for each in cards)
    assert second is first and config.taints == {"b"}
