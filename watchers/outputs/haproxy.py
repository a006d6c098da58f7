"""A file for HAProxy: a frontend, and a backend for each route."""

from collections.abc import Iterator

from ..fleet.snapshot import Snapshot
from .http_workers import Location, is_ip
from .options import STAMP, STAMP_PATH, RenderOptions
from .routes import ENGINE_CONTROLS, Route, short_routes

_HEAVIEST = 256
_TOLERANCE = 0.02
_MOST_REPEATS = 1000

# It has no `defaults` section, so that the user's own, with its logging, applies.
_FRONTEND = """\
# Written by `rollbook watch`.

frontend {own}
    mode http
    bind {listen}
    timeout client 1d
    timeout http-request 1m
    option forwardfor
    # A reload would close a kept connection just as the client sends on it.
    option httpclose
    http-request return status 200 content-type text/plain string "{stamp}\\n" if {{ path {stamp_path} }}
    http-request deny deny_status 400 if {{ path,url_dec -m reg /[.][.](/|$) }}
    http-request return status 404 if {{ path,url_dec -m reg {controls}$ }}
    # After a reload, the old process passes a late request to the listener again, where the new one takes it.
    use_backend {own}_again if {{ stopping }}
{rules}    default_backend {own}_unknown

backend {own}_unknown
    mode http
    timeout connect 5s
    timeout server 1d
    http-request return status 404
"""
_BACKEND = """
backend {name}
    mode http
    balance roundrobin
    timeout connect 5s
    timeout server 1d
    retries 3
    retry-on conn-failure
    option redispatch 1
    option httpclose
    http-reuse never
"""


def haproxy_config(snapshot: Snapshot, options: RenderOptions) -> str:
    """HAProxy answers 503 for a backend with no servers."""

    def objection(location: Location) -> str:
        if location.scheme == "https" and is_ip(location.host):
            return "HAProxy checks a certificate only against a host name"
        return options.objection_to_address(location)

    own = options.own_name
    found = short_routes(snapshot, options, objection)
    longest_first = sorted(found, key=lambda route: -len(route.prefix))
    rules = "".join(f"    use_backend {own}-{each.id} if {{ path_beg {each.prefix}/v1/ }}\n" for each in longest_first)
    parts = [
        _FRONTEND.format(
            own=own, listen=options.listen, stamp=STAMP, stamp_path=STAMP_PATH, controls=ENGINE_CONTROLS, rules=rules
        ),
        _BACKEND.format(name=f"{own}_again"),
        f"    server again {options.own_address}\n",
    ]
    for route in found:
        strip = f"    http-request replace-path ^.{{{len(route.prefix)}}}(.*) \\1\n"
        parts += _BACKEND.format(name=f"{own}-{route.id}"), strip, *_servers(route, options)
    return "".join(parts)


def _servers(route: Route, options: RenderOptions) -> Iterator[str]:
    for number, (each, weight) in enumerate(zip(route.servers, _weights(route), strict=True)):
        target = f"{options.ip_of(each.location)}:{each.location.port}{_tls(each.location)}"
        for given in range(0, weight, _HEAVIEST):
            yield f"    server w{number}.{given // _HEAVIEST} {target} weight {min(_HEAVIEST, weight - given)}\n"


def _weights(route: Route) -> list[int]:
    """HAProxy's end at 256, which is too coarse for a small split or a large fleet. A heavier server is repeated."""
    weights, heaviest = route.weights(_HEAVIEST), _HEAVIEST
    while True:
        total = sum(weights)
        shares = zip(route.servers, weights, strict=True)
        if all(abs(weight / total - each.share) <= _TOLERANCE * each.share for each, weight in shares):
            return weights
        finer = route.weights(heaviest := 2 * heaviest)
        if sum((weight - 1) // _HEAVIEST for weight in finer) > _MOST_REPEATS:
            return weights
        weights = finer


def _tls(location: Location) -> str:
    checks = f'verify required ca-file "${{SSL_CERT_FILE-@system-ca}}" verifyhost {location.host}'
    return f" ssl sni str({location.host}) {checks}" if location.scheme == "https" else ""
