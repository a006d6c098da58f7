"""Asking a router which file it has loaded."""

import errno

import aiohttp

from rollbook.discovery._support.http import read_body
from rollbook.discovery.errors import InvalidInput, Unreachable


class NoListener(Unreachable):
    """The connection was refused."""


async def loaded_stamp(url: str, timeout: float) -> str:
    """On a new connection, since an old one leads to an old process."""
    try:
        limit = aiohttp.ClientTimeout(timeout)
        async with aiohttp.request("GET", url, timeout=limit, allow_redirects=False) as response:
            if response.status != 200:
                raise Unreachable(f"{url} answers {response.status}")
            return (await read_body(response)).decode(errors="replace").strip()
    except (aiohttp.ClientError, TimeoutError, InvalidInput) as error:
        if isinstance(error, aiohttp.ClientConnectorError) and error.errno == errno.ECONNREFUSED:
            raise NoListener(f"nothing listens at {url}") from None
        raise Unreachable(f"{url} doesn't answer") from None
