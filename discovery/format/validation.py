"""What a writer checks beyond what readers do, so that nothing harmful or useless is stored."""

import hashlib
import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import get_args
from urllib.parse import urlsplit

from msgspec.structs import asdict

from ..errors import InvalidInput
from .cards import FILE_FIELDS, PLAIN_ENUMS, Asset, ModelCard, Role, RuntimeConfig
from .stored_card import card_json, read_card

KNOWN_VALUES: dict[str, Sequence[str]] = {
    "needs": get_args(Role),
    "model_type": (
        *("Chat", "Completions", "Embedding", "TensorBased", "Prefill", "Images", "Audios", "Videos", "Realtime"),
        *("Classify", "Pooling", "Rerank"),
    ),
    "model_input": ("Text", "Tokens", "Tensor"),
    "model_info": ("hf_config_json",),
    "tokenizer": ("hf_tokenizer_json", "tik_token_model"),
    "gen_config": ("hf_generation_config_json",),
    "prompt_context": ("oai_chat", "llama3_date_time"),
    "tool_call_arguments_format": ("json_string", "json_object"),
    "structural_tag_mode": ("off", "on"),
    "structural_tag_scope": ("auto", "always"),
    "structural_tag_schema": ("auto", "strict"),
    "tokenizer_backend": ("default", "fastokens", "basetenkenizer"),
    "kv_transfer_enforcement": ("required", "preferred"),
}
"""Dynamo 1.6.1 drops a card with any other value, so from a writer it is taken for a typing error."""


def checked_card(card: ModelCard) -> ModelCard:
    """The card as readers will see it."""
    if not isinstance(card, ModelCard):
        raise InvalidInput(f"a card must be a ModelCard, not {type(card).__name__}")
    try:
        card = read_card(card_json(card)).parsed
        if not card.name.strip():
            raise InvalidInput("its name is empty")
        if card.lora:
            raise InvalidInput("it is a LoRA adapter's; register the base card, then add the adapter")
        _check_vocabulary(card)
        _check_topology(card.runtime_config)
    except InvalidInput as error:
        raise InvalidInput(f"the model card is invalid: {error}") from None
    return card


def _check_vocabulary(card: ModelCard) -> None:
    used = asdict(card) | asdict(card.runtime_config)
    used["needs"] = [role for option in card.needs for role in option]
    flags = map(str.strip, card.model_type.split("|") if card.model_type.strip() else ())
    used["model_type"] = [flag for flag in flags if not re.fullmatch("0x[0-9a-fA-F]+", flag)]
    for name in *FILE_FIELDS, "prompt_formatter", "chat_template_file":
        if isinstance(used[name], str):
            raise InvalidInput(f"{name} must be an object, not text")
    for name in PLAIN_ENUMS:
        if not isinstance(used[name], str | None):
            raise InvalidInput(f"{name} must be text, not an object")
    for name, known in KNOWN_VALUES.items():
        for value in [used[name]] if isinstance(used[name], str) else used[name] or ():
            if value not in known:
                raise InvalidInput(f"{name} has {str(value)[:100]!r}; its values are {', '.join(known)}")
            if name in FILE_FIELDS and not isinstance(used[name][value], Asset):
                raise InvalidInput(f"{name}.{value} must have a path and a checksum, and may have a size")


def _check_topology(config: RuntimeConfig) -> None:
    for text in (*config.topology_domains, *config.topology_domains.values()):
        if not text or text != text.strip() or "=" in text:
            raise InvalidInput(f"topology_domains has {text!r}; it must not be empty, padded or hold =")
    domain, weight = config.kv_transfer_domain, config.kv_transfer_preferred_weight
    if domain is not None and domain not in config.topology_domains:
        raise InvalidInput(f"kv_transfer_domain is {domain!r}, which is not in topology_domains")
    if config.kv_transfer_enforcement and domain is None:
        raise InvalidInput("kv_transfer_enforcement needs a kv_transfer_domain")
    if (weight is not None) != (config.kv_transfer_enforcement == "preferred") or not 0 <= (weight or 0) <= 1:
        raise InvalidInput("kv_transfer_preferred_weight is 0 to 1, and goes with `preferred` enforcement")


def checked_url(url: str, may_be_unspecified: bool = False) -> str:
    """An address that others can call and that is safe to publish."""
    # Checked first, so that no later message repeats a secret.
    if re.search("[@?#]", url):
        raise InvalidInput("the URL must not hold credentials, a query or a fragment: every watcher reads it")
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError as error:
        raise InvalidInput(f"the URL {url!r} is malformed: {error}") from None
    if not url.startswith(("http://", "https://", "tcp://")) or not host or not re.fullmatch("[!-~]+", url):
        raise InvalidInput(f"the URL {url!r} must be http://HOST:PORT, https://HOST:PORT or tcp://IP:PORT/PATH")
    address = None
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
    if address and address.is_unspecified and not may_be_unspecified:
        raise InvalidInput(f"{host} is an address to listen on; give one that other hosts can call")
    if parts.scheme == "tcp" and not (address and port):
        raise InvalidInput(f"the URL {url!r} needs an IP address and a port: Dynamo doesn't resolve names")
    return url.rstrip("/")


def worker_id(given: str | int | None, *identity: object) -> str:
    """The given id, or else one that follows from the identity, and so survives a restart."""
    if given is None:
        digest = hashlib.blake2b("\0".join(map(str, identity)).encode(), digest_size=8).digest()
        return f"{int.from_bytes(digest) >> 1:x}"
    text = f"{given:x}" if isinstance(given, int) else given
    if not re.fullmatch("[0-9a-fA-F]{1,16}", text):
        raise InvalidInput(f"the id {given!r} must be 1 to 16 hex digits")
    return f"{int(text, 16):x}"
