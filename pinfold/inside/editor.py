"""Stands before `claude` on PATH, inside: `editor.py ARGUMENT...`.

A copy of this file runs in the sandbox, with the standard library and `client`. Nothing trusts it. If an
editor has the workspace open, it leaves a server behind that Claude Code takes for that editor. The server
turns WebSocket messages into lines, and passes those through the request socket.
"""

import base64
import contextlib
import fcntl
import glob
import hashlib
import importlib
import json
import os
import signal
import socket
import sys
import threading
from typing import Any, BinaryIO

ACCEPT = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # RFC 6455's
TEXT, CLOSE, PING, PONG = 1, 8, 9, 10


def frame(kind: int, data: bytes) -> bytes:
    size = len(data)
    head = (
        bytes([size])
        if size < 126
        else b"\x7e" + size.to_bytes(2)
        if size < 65536
        else b"\x7f" + size.to_bytes(8)
    )
    return bytes([0x80 | kind]) + head + data


def read_frame(stream: BinaryIO) -> tuple[int, bool, bytes]:
    """Its kind, whether it ends a message, and its data."""
    first, second = stream.read(2)
    size = second & 0x7F
    size = int.from_bytes(stream.read(2 if size == 126 else 8)) if size >= 126 else size
    mask = (stream.read(4) * (size // 4 + 1))[:size]
    return (
        first & 0xF,
        first >= 0x80,
        (int.from_bytes(stream.read(size)) ^ int.from_bytes(mask)).to_bytes(size),
    )


def converse(client: Any, connection: socket.socket, token: str) -> None:
    """Serves one WebSocket client that has the `token`, and relays between it and the supervisor."""
    near, far = socket.socketpair()
    sending = threading.Lock()

    def send(kind: int, data: bytes) -> None:
        with sending:
            connection.sendall(frame(kind, data))

    def ask() -> None:
        with contextlib.suppress(OSError):
            client.request("EditorLink", [True], far.fileno(), far.fileno())
        far.shutdown(socket.SHUT_RDWR)

    def answer() -> None:
        with contextlib.suppress(OSError):
            for line in near.makefile("rb"):
                send(TEXT, line.rstrip())
            connection.shutdown(socket.SHUT_RDWR)

    with connection, near, contextlib.suppress(OSError, ValueError, KeyError):
        stream = connection.makefile("rb")
        lines = (it.partition(b":") for it in iter(lambda: stream.readline(8192).strip(), b""))
        headers = {name.lower(): value.strip() for name, _, value in lines}
        # Without namespaces, other programs and web pages can reach this port.
        if headers[b"x-claude-code-ide-authorization"] != token.encode():
            return
        proof = base64.b64encode(hashlib.sha1(headers[b"sec-websocket-key"] + ACCEPT).digest())
        reply = b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        reply += b"Sec-WebSocket-Protocol: mcp\r\n" if b"sec-websocket-protocol" in headers else b""
        connection.sendall(reply + b"Sec-WebSocket-Accept: %s\r\n\r\n" % proof)
        for work in (ask, answer):
            threading.Thread(target=work, daemon=True).start()
        try:
            while (received := read_frame(stream))[0] != CLOSE:
                kind, is_last, data = received
                if kind == PING:
                    send(PONG, data)
                elif kind != PONG:
                    near.sendall(data.replace(b"\n", b" ") + b"\n" * is_last)
            send(CLOSE, b"")
        finally:
            near.shutdown(socket.SHUT_RDWR)


def serve(client: Any, listener: socket.socket, token: str, claude: int) -> None:
    """Until that process has ended."""
    listener.settimeout(1)
    with contextlib.suppress(OSError):
        while True:
            os.kill(claude, 0)
            with contextlib.suppress(TimeoutError):
                arguments = (client, listener.accept()[0], token)
                threading.Thread(target=converse, args=arguments, daemon=True).start()


def remove_stale(folder: str) -> None:
    """A server that is killed with its run leaves its file, and a later run has the same process ids."""
    for path in glob.glob(f"{glob.escape(folder)}/*.lock"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if b'"pinfold": true' in file.read():
                os.unlink(path)


def link(client: Any) -> None:
    """If an editor has the workspace open, writes a lock file for it and leaves a server behind."""
    folder = os.path.join(os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~/.claude"), "ide")
    remove_stale(folder)
    source, sink = os.pipe()
    if client.request("EditorLink", [False], sink=sink) != 0:
        return
    editor, claude, token = json.loads(os.read(source, 65536)), os.getpid(), os.urandom(16).hex()
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    if editor.pop("isOurs"):
        os.environ["CLAUDE_CODE_SSE_PORT"] = str(port)
    os.makedirs(folder, exist_ok=True)
    lock = os.open(path := f"{folder}/{port}.lock", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    fcntl.flock(lock, fcntl.LOCK_EX)
    os.write(
        lock,
        json.dumps(
            {**editor, "pid": claude, "transport": "ws", "authToken": token, "pinfold": True}
        ).encode(),
    )
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            serve(client, listener, token, claude)
            os.unlink(path)
    finally:
        os._exit(0)


if __name__ == "__main__":
    sys.path.append(os.path.dirname(__file__))
    published = importlib.import_module("client")
    try:
        link(published)
    except (OSError, ValueError) as problem:
        print(f"pinfold: the editor is not linked: {problem}", file=sys.stderr)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    published.run_real("claude", sys.argv[1:])
    print("pinfold: claude: not found in the sandbox. Check its name and PATH.", file=sys.stderr)
    sys.exit(127)
