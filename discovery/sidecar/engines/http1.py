"""One HTTP/1.1 exchange, on a connection of its own.

A kept connection that the engine closes just then would look like a failure. With no pool to keep, h11 is enough, and
aiohttp's client would be a sixth of the sidecar's memory.
"""

import ssl
from functools import cache
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import anyio
import h11
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from ..._support.addresses import socket_address
from ..._support.http import check_body_size

_HEADERS = {"Connection": "close", "Accept-Encoding": "identity", "User-Agent": "rollbook"}
_URL_PUNCTUATION = "%/?&=:@!$'()*+,;[]"


class CannotConnect(Exception):
    """Its cause says why."""


class Response(NamedTuple):
    status: int
    headers: dict[str, str]
    """Their names are in lower case."""
    body: bytes


async def exchange(method: str, url: str, headers: dict[str, str], body: bytes, tls: ssl.SSLContext | None) -> Response:
    """`tls` is for an https URL, in place of the system's trust."""
    parts, connection = urlsplit(url), h11.Connection(h11.CLIENT)
    target = quote(parts._replace(scheme="", netloc="", path=parts.path or "/", fragment="").geturl(), _URL_PUNCTUATION)
    fields = {"Host": parts.netloc.encode("idna").decode()} | _HEADERS | headers
    if body:
        fields["Content-Length"] = str(len(body))
    request = h11.Request(method=method, target=target, headers=list(fields.items()))
    message = connection.send(request) + connection.send(h11.Data(body))
    host, port = socket_address(url)
    try:
        socket = await anyio.connect_tcp(host, port)
    except OSError as error:
        raise CannotConnect from error
    async with socket:
        stream: ByteStream = socket
        if parts.scheme == "https":
            context = tls or _system_trust()
            stream = await TLSStream.wrap(socket, hostname=host, ssl_context=context, standard_compatible=False)
        await stream.send(message)
        return await _receive(stream, connection)


async def _receive(stream: ByteStream, connection: h11.Connection) -> Response:
    status, headers, body = 0, {}, bytearray()
    while not isinstance(event := connection.next_event(), h11.EndOfMessage):
        if isinstance(event, h11.Response):
            status = event.status_code
            headers = {name.decode(): value.decode(errors="replace") for name, value in event.headers}
        elif isinstance(event, h11.Data):
            body += event.data
            check_body_size(body)
        elif event is h11.NEED_DATA:
            connection.receive_data(await anext(stream, b""))
    return Response(status, headers, bytes(body))


@cache
def _system_trust() -> ssl.SSLContext:
    return ssl.create_default_context()
