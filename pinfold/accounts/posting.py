"""One request to a token endpoint from outside, by the way that the proxy would take."""

import contextlib
import json
import socket
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

from egress.transport.upstream import Proxy

# To give up on an answer is to lose the token that was spent for it.
CONNECT_SECONDS, ANSWER_SECONDS = 25, 60
LARGEST_ANSWER = 1 << 16


class Way(NamedTuple):
    """How a server is reached, and the `roots` by which it is verified."""

    address: str
    proxy: Proxy | None
    roots: str


class TokenRequest(NamedTuple):
    """A POST to a token endpoint. `fields` go as JSON or as a form. `agent` is the User-Agent."""

    url: str
    way: Way
    fields: dict[str, str | int]
    is_json: bool
    agent: str


def post(request: TokenRequest) -> tuple[int, bytes]:
    """Sends a token request, and gives the status and body. No redirection is followed. Raises OSError."""
    import http.client
    import ssl

    parts, (address, proxy, roots) = urlsplit(request.url), request.way
    host, port, context = parts.hostname or "", parts.port or 443, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    kind = "application/json" if request.is_json else "application/x-www-form-urlencoded"
    headers = {"Content-Type": kind, "Accept": "application/json", "User-Agent": request.agent or "pinfold"}
    try:
        body = (json.dumps(request.fields) if request.is_json else urlencode(request.fields)).encode()
        context.load_verify_locations(cadata=roots)
        if proxy:
            carrier = http.client.HTTPConnection(proxy.host, proxy.port, CONNECT_SECONDS)
            login = {"Proxy-Authorization": proxy.authorization.decode()} if proxy.authorization else {}
            carrier.set_tunnel(address, port, login)
            carrier.connect()
            plain = carrier.sock
        else:
            plain = socket.create_connection((address, port), CONNECT_SECONDS)
        with contextlib.closing(http.client.HTTPSConnection(host, port, context=context)) as connection:
            connection.sock = context.wrap_socket(plain, server_hostname=host)
            connection.sock.settimeout(ANSWER_SECONDS)
            connection.request("POST", parts.path, body, headers)
            response = connection.getresponse()
            return response.status, response.read(LARGEST_ANSWER)
    except (http.client.HTTPException, ValueError) as error:
        raise OSError(0, type(error).__name__) from None
