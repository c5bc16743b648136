"""Claude Code's link to an editor. The tree sends a line for each message, and never has its token."""

import contextlib
import functools
import json
import os
import socket
import threading
from collections.abc import Iterator

from wsproto import ConnectionType, WSConnection, events

from fsguard.rules.paths import Access
from pinfold.desktop import editors
from pinfold.desktop.link import EditorFilter, Message, error
from pinfold.log.record import Record
from pinfold.policy.site import within
from pinfold.requests.call import CHUNK, Call, Context
from pinfold.requests.messages import EditorLink

LONGEST_MESSAGE = 8 << 20
HANDSHAKE_SECONDS = 10


def may(context: Context, access: Access, path: str) -> bool:
    """Only in the workspace, where a path means the same on both sides, and not a file that may be masked."""
    settings = context.settings
    is_masked = os.path.basename(path).startswith(".env") or any(
        it.source == path for it in settings.home.masked_in_place
    )
    verdicts = [settings.guard.files.decide(it, os.fsencode(path)) for it in ("read", access)]
    return (
        within(path, settings.workspace)
        and not is_masked
        and all(it.action == "allow" and not it.vetting for it in verdicts)
    )


class EditorSocket:
    """A WebSocket to the editor. Any thread may send."""

    def __init__(self, end: socket.socket, editor: editors.Editor) -> None:
        self._end, self._protocol, self._lock = end, WSConnection(ConnectionType.CLIENT), threading.Lock()
        token = (b"X-Claude-Code-Ide-Authorization", editor.token.encode())
        self.send(
            events.Request(f"127.0.0.1:{editor.port}", "/", extra_headers=[token], subprotocols=["mcp"])
        )
        self._events = self._receive()
        if not isinstance(next(self._events, None), events.AcceptConnection):
            raise ValueError(f"{editor.name} does not accept the connection")
        end.settimeout(None)

    def send(self, event: events.Event) -> None:
        with self._lock:
            self._end.sendall(self._protocol.send(event))

    def messages(self) -> Iterator[Message]:
        parts = []
        for event in self._events:
            if isinstance(event, events.CloseConnection):
                return
            if isinstance(event, events.Ping):
                self.send(event.response())
            elif isinstance(event, events.TextMessage):
                parts.append(event.data)
                if event.message_finished:
                    yield json.loads("".join(parts))
                    parts.clear()

    def _receive(self) -> Iterator[events.Event]:
        while data := self._end.recv(CHUNK):
            self._protocol.receive_data(data)
            yield from self._protocol.events()


def tell(call: Call, message: Message) -> None:
    call.write(json.dumps(message).encode() + b"\n")


def pass_back(call: Call, connection: EditorSocket, link: EditorFilter) -> None:
    with contextlib.suppress(Exception):
        for given in connection.messages():
            if message := link.to_tree(given):
                tell(call, message)
    call.end()


def serve(call: Call, request: EditorLink) -> int:
    """Names the editor that has the workspace open, or relays messages to it through the filter."""
    context, outside = call.context, call.context.outside()
    workspace = context.settings.workspace
    editor = editors.find(workspace, outside.environ)
    if not editor or "claude-code" not in context.settings.presets:
        return 1
    outside.refuse_open(editor.lock)
    if not request.connects:
        tell(call, {"ideName": editor.name, "workspaceFolders": [workspace], "isOurs": editor.is_ours})
        return 0
    record = Record(
        "editor", editor.name, "allow", "the editor's link", "built-in", final=True, cause="built-in"
    )
    try:
        end = socket.create_connection(("127.0.0.1", editor.port), HANDSHAKE_SECONDS)
    except OSError as problem:
        raise ValueError(f"{editor.name} does not answer: {problem}") from None
    with end:
        connection, link = EditorSocket(end, editor), EditorFilter(functools.partial(may, context))
        call.settle(record._replace(operation="link"))
        threading.Thread(target=pass_back, args=(call, connection, link), daemon=True).start()
        call.open_input()
        try:
            while (line := call.read_line(LONGEST_MESSAGE, None)).endswith(b"\n"):
                pass_on(call, connection, link, json.loads(line), record)
        finally:
            end.shutdown(socket.SHUT_RDWR)
    return 0


def pass_on(call: Call, connection: EditorSocket, link: EditorFilter, given: Message, record: Record) -> None:
    message, opens, refusal, _ = link.to_editor(given)
    if refusal:
        call.settle(record._replace(decision="deny", reason=refusal))
    elif opens:
        reason = "the editor's linters and language servers may then run the project's code, outside"
        question = record._replace(decision="ask", operation="diff", reason=reason, cause="unlisted")
        if call.settle(question).decision != "allow":
            message, refusal = None, "the user has not agreed to diffs in the editor"
    if message:
        connection.send(events.TextMessage(json.dumps(message)))
    elif "id" in given:
        tell(call, error(given["id"], refusal or "that is not passed on to the editor"))
