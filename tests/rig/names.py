"""Host names with several addresses. They stand in for DNS, in this process only."""

import socket


def resolve_to(monkeypatch, host, addresses):
    """From now on the name has the IP addresses in this list, which the caller can change."""
    real = socket.getaddrinfo

    def look_up(asked, *args, **kwargs):
        if asked == host and not addresses:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        standing_for = addresses if asked == host else [asked]
        return [each for address in standing_for for each in real(address, *args, **kwargs)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
