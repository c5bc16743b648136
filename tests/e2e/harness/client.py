"""Runs inside the sandbox: a bare client for each way out, which sends names exactly as they are given."""

import json
import os
import socket
import sys
from urllib.parse import urlsplit

ROUTES = ("http", "connect", "socks5", "direct")
PATIENCE = 30


def connect_to_proxy():
    proxy = urlsplit(os.environ["http_proxy"])
    return socket.create_connection((proxy.hostname, proxy.port), PATIENCE)


def receive(connection, size):
    data = b""
    while len(data) < size:
        if not (piece := connection.recv(size - len(data))):
            raise ConnectionError("closed early")
        data += piece
    return data


def receive_all(connection):
    return b"".join(iter(lambda: connection.recv(65536), b""))


def through_connect(host, port):
    connection = connect_to_proxy()
    connection.sendall(f"CONNECT {host}:{port} HTTP/1.1\r\n\r\n".encode())
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        head += receive(connection, 1)
    if head.split()[1] != b"200":
        raise ConnectionError((head + connection.recv(65536)).decode(errors="replace"))
    return connection


def through_socks5(host, port):
    connection, name = connect_to_proxy(), host.encode()
    connection.sendall(b"\5\1\0")
    receive(connection, 2)
    connection.sendall(b"\5\1\0\3" + bytes([len(name)]) + name + port.to_bytes(2))
    _, status, _, family = receive(connection, 4)
    if status:
        raise ConnectionError(f"SOCKS5 reply {status}")
    receive(connection, 6 if family == 1 else 18)
    return connection


def tunnel(route, host, port):
    if route == "direct":
        return socket.create_connection((host, port), PATIENCE)
    return {"connect": through_connect, "socks5": through_socks5}[route](host, port)


def send_request(route, host, port, path="/", method="GET", headers=""):
    connection = connect_to_proxy() if route == "http" else tunnel(route, host, port)
    target = f"http://{host}:{port}{path}" if route == "http" else path
    head = f"{method} {target} HTTP/1.1\r\nHost: {host}:{port}\r\nConnection: close\r\n{headers}\r\n"
    connection.sendall(head.encode())
    return connection


def fetch(*target):
    try:
        with send_request(*target) as connection:
            return receive_all(connection).decode(errors="replace")
    except TimeoutError:
        raise  # A refusal comes at once, so a hang is a failure of the test.
    except (OSError, UnicodeError) as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    print(json.dumps([fetch(*target) for target in json.load(sys.stdin)]))
