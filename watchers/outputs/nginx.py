"""A file for nginx's `http` block: an upstream for each route, and a server in front of them."""

from collections.abc import Iterator

from ..fleet.snapshot import Snapshot
from .http_workers import Location
from .options import STAMP, STAMP_PATH, RenderOptions
from .routes import ENGINE_CONTROLS, Route, short_routes

_SERVERS_PER_MIB = 500

_SERVER = """\
# Written by `rollbook watch`. Put your own directives for this server in rollbook.d/*.conf.

# After a reload, an old process finishes its connections by the old workers. So a request that was slow to arrive
# is passed to the listener again, where the newest process takes it.
upstream {own}_again {{ server {own_address} max_fails=0; }}
map "$http_x_rollbook_again:$connection_time" ${own}_next {{
    ~^(1:|:0\\.[01]) $rollbook_route;
    default {own}_again$request_uri;
}}

server {{
    listen {listen};
    # A reload would close a kept connection just as the client sends on it.
    keepalive_timeout 0;
    client_max_body_size 256m;
    proxy_http_version 1.1;
    proxy_buffering off;
    proxy_connect_timeout 5s;
    proxy_send_timeout 1d;
    proxy_read_timeout 1d;
    proxy_next_upstream error timeout;
    proxy_next_upstream_tries 4;
    proxy_set_header Host $host;
    proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
    proxy_set_header X-Rollbook-Again 1;
    include rollbook.d/*.conf;
    if ($uri ~ "{controls}$") {{ return 404; }}

    location / {{ set $rollbook_route ""; return 404; }}
    location = {stamp_path} {{ access_log off; return 200 "{stamp}\\n"; }}
    # A mirror makes nginx read the whole body before it looks at the time. Nothing is copied.
    location = /rollbook/nothing {{ internal; return 204; }}
"""
_LOCATION = """\
    location ^~ {prefix}/v1/ {{
        set $rollbook_route {upstream};
        rewrite "(?s)^.{{{length}}}(.*)" $1 break;
        mirror /rollbook/nothing;
        proxy_pass http://${own}_next;
    }}
"""


def nginx_config(snapshot: Snapshot, options: RenderOptions) -> str:
    def objection(location: Location) -> str:
        return (
            "the nginx feed calls no HTTPS worker"
            if location.scheme == "https"
            else options.objection_to_address(location)
        )

    own, found = options.own_name, short_routes(snapshot, options, objection)
    parts = [
        _SERVER.format(
            own=own,
            own_address=options.own_address,
            listen=options.listen,
            stamp=STAMP,
            stamp_path=STAMP_PATH,
            controls=ENGINE_CONTROLS,
        )
    ]
    for route in found:
        if route.servers:
            upstream = f"{own}-{route.id}"
            parts.append(_LOCATION.format(own=own, upstream=upstream, prefix=route.prefix, length=len(route.prefix)))
        else:  # An empty upstream is invalid, and one that is all `down` gives 502.
            parts.append(f"    location ^~ {route.prefix}/v1/ {{ return 503; }}\n")
    parts.append("}\n")
    # Without shared memory, each of nginx's processes would start its round at the same worker after every reload.
    zone = f"zone {own} {1 + sum(len(each.servers) + 1 for each in found) // _SERVERS_PER_MIB}m"
    for route in found:
        if route.servers:
            parts += f"\nupstream {own}-{route.id} {{\n    {zone};\n", *_servers(route, options), "}\n"
    return "".join(parts)


def _servers(route: Route, options: RenderOptions) -> Iterator[str]:
    """With `max_fails=0`, since nginx would shun a worker for 10 s after one error, and then answer 502."""
    for each, weight in zip(route.servers, route.weights(), strict=True):
        yield f"    server {options.ip_of(each.location)}:{each.location.port} weight={weight} max_fails=0;\n"
