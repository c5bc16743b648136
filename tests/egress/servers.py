"""Loopback servers that record what reaches them."""

import contextlib
import hashlib
import http.server
import socket
import threading


class Server:
    """Runs `handle(connection)` in a thread for each connection."""

    def __init__(self, handle, address="127.0.0.2", port=0):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self.listener = socket.create_server((address, port), family=family, backlog=4096)
        self.port = self.listener.getsockname()[1]
        self.handle = handle
        self.connections = 0
        self.requests = []
        self.thread = threading.Thread(target=self.accept, daemon=True)
        self.thread.start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self.listener.accept()
                self.connections += 1
                threading.Thread(target=self.converse, args=(connection,), daemon=True).start()

    def converse(self, connection):
        with connection, contextlib.suppress(OSError):
            self.handle(connection)

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.thread.join()
        self.listener.close()


def echo(connection):
    while data := connection.recv(1 << 16):
        connection.sendall(data)


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def read_until(connection, end=b"\r\n\r\n"):
    data = b""
    while not data.endswith(end):
        byte = connection.recv(1)
        assert byte, f"the connection ended after {data!r}"
        data += byte
    return data


def read_exactly(connection, count):
    with connection.makefile("rb", buffering=0) as stream:
        data = b""
        while len(data) < count and (piece := stream.read(count - len(data))):
            data += piece
        return data


class Site(http.server.BaseHTTPRequestHandler):
    """Answers with the method, path and the body's hash. `/status/N` picks the status."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def pieces(self):
        if self.headers["Transfer-Encoding"] == "chunked":
            while size := int(self.rfile.readline() or b"0", 16):
                yield self.rfile.read(size)
                self.rfile.readline()
            self.rfile.readline()
        else:
            yield self.rfile.read(int(self.headers["Content-Length"] or 0))

    def answer(self):
        digest = hashlib.sha256()
        for piece in self.pieces():
            digest.update(piece)
        self.server.requests.append((self.command, self.path, self.headers))
        body = f"{self.command} {self.path} {digest.hexdigest()}".encode()
        self.send_response(int(self.path[8:]) if self.path.startswith("/status/") else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_HEAD = do_DELETE = answer

    def log_message(self, *arguments):
        pass


def website(address="127.0.0.2", port=0, handler=Site, tls=None):
    def handle(connection):
        with tls.wrap_socket(connection, server_side=True) if tls else connection as stream:
            handler(stream, ("", 0), server)

    server = Server(handle, address, port)
    return server
