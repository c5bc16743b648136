"""What pinfold's processes, the sandbox, an editor, a terminal and the system say to the supervisor."""

import contextlib
import io
import json
import os
import re
import shlex
import socket
import struct
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import sexpdata

from egress.inspect.messages import FROM_INSPECTOR, JudgeRequest
from fsguard import codec
from fsguard.channel import Channel
from fsguard.events import Event, ProcessInfo
from fsguard.linux import messages as gate_messages
from fsguard.linux.gate.calls import addresses
from fsguard.linux.no_namespaces import datagrams
from fsguard.macos import messages as mac_messages
from fsguard.macos.seatbelt import denials, sbpl
from fsguard.rules import launches
from fsguard.rules.commands import CommandPolicy
from fsguard.rules.paths import FilePolicy
from fsguard.rules.policy import Policy
from fsguard.rules.verdict import Verdict
from fsguard.wall import WallError
from pinfold.accounts import lfs, signing, supply
from pinfold.accounts.agents import issuer
from pinfold.api import messages as api_messages
from pinfold.desktop import link, urls
from pinfold.errors import PinfoldError
from pinfold.escape import printable
from pinfold.home.agents import databases, layouts
from pinfold.home.agents.database_process import Dump, Found, Ran
from pinfold.inside import client, editor
from pinfold.log import hints, redaction
from pinfold.log.record import Record
from pinfold.policy import git_urls
from pinfold.proxy import messages as proxy_messages
from pinfold.requests import table
from pinfold.run import control
from pinfold.run.terminal.clipboard import ClipboardFilter
from pinfold.run.terminal.screen import Screen
from tests.fuzz.targets import loaded, seeds, splits, text

POLICY = Policy(FilePolicy("compat", b"/w", []), CommandPolicy([]))
REPORTS = (*gate_messages.REPORTS, *mac_messages.FROM_GATE, *proxy_messages.FROM_PROXY, *api_messages.TO_HOST)
ACCEPTED = {kind.__name__: kind for kind in (*REPORTS, *FROM_INSPECTOR, Event, Record)}
PROCESS = ProcessInfo(1, "/a", ("a", "b"))


@seeds(
    codec.encode(Event("read", "/a", "open", Verdict("deny", "a", "b"), (PROCESS,))),
    codec.encode(JudgeRequest(1, 2, "GET", "/", "a.test", [(b"a", b"b")])),
    codec.encode(Record("net", "a.test", "deny", port=1, process=(PROCESS,))),
)
def channel_message(data):
    """What is accepted can be sent on, and arrives as it left."""
    with contextlib.suppress(codec.ProtocolError):
        written = codec.encode(codec.decode(data, ACCEPTED))
        assert codec.encode(codec.decode(written, ACCEPTED)) == written


@seeds(
    b'["Found",[[["a",1,1.5,null,["AP8="]]]]]\n["Ran",[["a","b","c","d","e"]]]\n'
    b'["Dump",[17]]\nSQLite format 3\0a',
    b'["Ran",[[]]]\n["Dump",[0]]\n',
)
def database_replies(data):
    """Of messages, one on each line, and then plain bytes: rows have SQLite's types, or it is an OSError."""
    *messages, rest = data[:8192].split(b"\n")
    near, far = socket.socketpair()
    with near, far, contextlib.suppress(OSError), databases._as_damage():
        far.sendall(b"".join(len(it).to_bytes(4) + it for it in messages) + rest)
        far.shutdown(socket.SHUT_WR)
        copy = databases.DatabaseCopy(Channel(near, [Found, Ran, Dump]))
        values = [value for row in copy.execute("SELECT 1") for value in row.values()]
        assert all(it is None or type(it) in (str, int, float, bytes) for it in values)
        assert copy.image()[:16] in (b"", b"SQLite format 3\0")


@seeds({"v": 1, "do": "answer", "id": "a", "choice": "once"})
def control_message(data):
    with contextlib.suppress(PinfoldError):
        control.perform(control.Handlers(list, max, str), control.parse(data))


@seeds(["GitSsh", ["git@a.test", 22, "git-upload-pack", "a", True]], ["Grant", ["read", "/a", "b"]])
def request_line(data):
    """A request has plain fields. Any text that the client sends arrives as it is."""
    with contextlib.suppress(codec.ProtocolError):
        row, request = table.parse(data + b"\n")
        assert table.TABLE[type(request)] is row
        assert all(type(field) in (str, int, bool) for field in request)
    line = client.as_json(["OpenUrl", [text(data[:1000])]]).encode() + b"\n"
    assert table.parse(line)[1].url == text(data[:1000])


@seeds(b"git@a.test:me/x.git", b"ssh://me@[::1]:22/~/a%20b", b"https://me:x@a.test/x")
def git_url(data):
    if url := git_urls.parse_url(text(data)):
        assert url.scheme != "ssh" or not any(it.startswith("-") for it in (url.user, url.host, url.path))
        assert re.fullmatch(r"[\w.:-]+", url.host)


@seeds(b"object %s\ntype commit\ntag v\ntagger a <b> 1 +0000\n\nc\n" % (b"1" * 40))
def signed_object(data):
    with contextlib.suppress(ValueError):
        assert signing.describe(data)[0] in ("commit", "tag") and data.startswith((b"tree ", b"object "))


@seeds({"href": "https://a.test/a", "header": {"Authorization": "dummy-lent"}, "expires_in": 9})
def lfs_answer(data):
    with contextlib.suppress(ValueError):
        answer = json.loads(lfs.without_token(data, [SimpleNamespace(take=lambda *_: True)]))
        assert answer.get("header") in (None, {"Authorization": f"Bearer {lfs.STAND_IN}"})


@seeds(b"eyJhIjoxfQ.eyJleHAiOjF9.c")
def web_token(data):
    assert isinstance(supply.claims(text(data)), dict)


@seeds(b"https://a.test:8/a b?redirect_uri=http%3A%2F%2Flocalhost%3A9#c")
def url_to_open(data):
    """What the browser gets means nothing to a quoting shell, and has the host that is shown."""
    try:
        url = urls.parse(text(data))
    except ValueError:
        return
    assert re.fullmatch(r"(?i)https?://[!-~]+", url.text) and not re.search(r"[$`\"'\\]", url.text)
    assert urls.parse(url.text) == url


def is_open(path):
    return os.path.realpath(path).startswith("/no/w/")


def call(tool, **arguments):
    return {"id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}


DIFF = {"old_file_path": "/no/w/a", "new_file_path": "/no/w/a", "new_file_contents": "a", "tab_name": "b"}
DIAGNOSTICS = {"content": [{"text": json.dumps([{"uri": "file:///no/w/a"}, {"uri": "file:///no/key"}])}]}


@seeds(
    [call("openDiff", **DIFF), {"method": "selection_changed", "params": {"filePath": "/no/w/a"}}],
    [call("getDiagnostics", uri="file:///no/w/a"), {"id": 1, "result": DIAGNOSTICS}],
    [{"id": "a", "method": "tools/list"}, {"id": "a", "result": {"tools": [{"name": "executeCode"}]}}],
)
def editor_link(data):
    """Of a request and its answer: only listed tools and open files pass, in either direction."""
    if not isinstance(pair := loaded(data), list) or len(pair) != 2:
        return
    judge = link.EditorFilter(lambda access, path: is_open(path))
    sent, back = judge.to_editor(pair[0]).message, judge.to_tree(pair[1])
    if sent and sent["method"] == "tools/call":
        assert sent["params"]["name"] in link.TOOLS
        assert is_open(sent["params"]["arguments"].get("new_file_path", "/no/w/a"))
        if (
            sent["params"]["name"] == "getDiagnostics"
            and back
            and "method" not in back
            and back.get("result")
        ):
            files = json.loads(back["result"]["content"][0]["text"])
            assert all(is_open(unquote(urlsplit(it["uri"]).path)) for it in files)
    if back and "method" in back:
        assert is_open(back["params"]["filePath"])


@seeds(b"a", b"b" * 126)
def websocket_frame(data):
    """A frame that is written, and masked as a client does, reads back."""
    head = bytearray(editor.frame(editor.TEXT, data)[: -len(data) or None])
    head[1] |= 0x80
    hidden = bytes(byte ^ b"mask"[at % 4] for at, byte in enumerate(data))
    assert editor.read_frame(io.BytesIO(head + b"mask" + hidden)) == (editor.TEXT, True, data)


@seeds(
    {"type": "user", "cwd": "/w", "permissionMode": "a", "attachment": {"type": "goal_status"}},
    {"type": "turn_context", "payload": {"id": "a", "cwd": "/b", "sandbox_policy": {"type": "c"}}},
    {"$set": {"directories": ["/"]}, "directories": ["/"]},
)
def transcript(data):
    """What comes back needs no more filtering."""
    for kind in layouts.LAYOUTS.values():
        layout = kind(["/w"])
        layout.entering(data)
        kept = layouts.spell(filter(None, map(layout.returning, layouts.records(data))))
        assert layouts.spell(filter(None, map(layout.returning, layouts.records(kept)))) == kept


@seeds(b"a\x1b[2J\xc2\x9b\xe2\x80\xae\xff")
def terminal_text(data):
    shown = printable(text(data))
    assert shown.isprintable() and printable(shown) == shown


@seeds(b"a\x1b]52;c;\1\x07b", b"\x9d5522;\1\x9c\x1bP@kitty-cmd\1\x1b\\", b"\xe2\x80\x9d52;a")
def terminal_answer(data):
    """No answer keeps the clipboard's content, for which the byte 1 stands, however it is split."""
    results = []
    for pieces in splits(data):
        results.append(passed := b"".join(map(ClipboardFilter().passed, pieces)))
        assert not re.search(rb"(\x1b\](52|5522|5113);|\x1bP@kitty-cmd)[\w;=]*\x01", passed)
    assert len({re.sub(rb"\xc2(?=\x9c)", b"", it) for it in results}) == 1


@seeds(b"\x1b[?1049;25h\x1b[2;9ra\x1b[?7l\xe2\x80")
def terminal_modes(data):
    """The screen is given back in the same way, however the output was split."""
    restored = set()
    for pieces in splits(data[:64]):
        screen = Screen()
        for piece in pieces:
            screen.watch(piece)
        restored.add(screen.borrow() + screen.give_back())
    assert len(restored) == 1


@seeds(b"curl\0-u\0me:\1\0https://a:\1@a.test\0--token=\1")
def logged_arguments(data):
    words = tuple(text(data).replace("\1", "dummy-known").split("\0"))
    kept = redaction.Redactor(["dummy-known"]).arguments(words)
    assert not any("dummy-known" in it for it in kept) and sum(map(len, kept)) < 1100


@seeds(b"/a/b 'c'.tmp", b"a.test")
def allow_line(data):
    """A shell reads the line as `pinfold allow` and one rule, which is no pattern and no option."""
    for kind in ("net", "write", "exec", "push"):
        if line := hints.allow_line(Record(kind, text(data), "deny", arguments=("a", text(data)))):
            *command, rule = shlex.split(line)
            assert command in (["pinfold", "allow"], ["pinfold", "allow", f"--{kind}"])
            assert line.isprintable() and not re.search(r"\A-|[*?$]", rule)


@seeds(
    {"eventMessage": "2 duplicate reports for Sandbox: a(1) deny(1) file-write-create /a/b\ntag"},
    {"eventMessage": "Sandbox: a(1) deny(1) forbidden-link-priv<file-read-data> /a /b\ntag"},
    {"eventMessage": "Sandbox: a(1) deny(1) process-exec* /a\ntag"},
    {"eventMessage": "Sandbox: a(1) deny(1) mach-lookup a.b\ntag"},
)
def seatbelt_denial(data):
    events = denials.parse(data, b"tag", POLICY)
    assert len(events) <= 1000 and all(it.verdict.action == "deny" for it in events[:1])


@seeds(b'/a "b" \\c;)')
def seatbelt_string(data):
    """A path stays one string in a profile, as another reader of S-expressions finds."""
    with contextlib.suppress(WallError):
        profile = sbpl.render([sbpl.Section("a", [sbpl.allow("b", sbpl.each("literal", [data]))])], b"tag")
        assert sexpdata.parse(profile)[1][1][2][1:] == [data.decode()]


@seeds(b"#! /bin/sh -e \n\1a", b"\1/lib/ld-linux.so.2\1--argv0\1busybox\1/bin/a\1nc")
def program_start(data):
    """Of a file's head, and the arguments after it."""
    head, *words = data.replace(b"\0", b"").split(b"\1")
    files = SimpleNamespace(resolve=bytes, read_link=lambda _: None, written=bool)
    files.head = lambda path: head if path == b"/a" else b""
    for path in (b"/a", *words[:1]):
        assert 1 <= len(launches.describe(path, path, words, files)) <= 8


@seeds(addresses.internet(2, "192.0.2.1", 80), addresses.internet(10, "2001:db8::1", 80), b"\1\0/a\0b")
def socket_address(data):
    with contextlib.suppress(OSError):
        assert b"\0" not in addresses.unix_path(data)
    if found := addresses.destination(data):
        assert addresses.destination(addresses.internet(addresses.family(data), *found)) == found


@seeds(struct.pack("Qii4s4x", 20, 0, 1, b"tos") * 2)
def ancillary_data(data):
    """What `sendmsg` is given divides into messages that lie within it."""
    with contextlib.suppress(OSError):
        found = datagrams._control_messages(SimpleNamespace(memory=lambda *_: data), 0, len(data))
        assert sum(16 + len(content) for *_, content in found) <= len(data)


@seeds({"grant_type": "refresh_token", "refresh_token": "a"}, b"grant_type=refresh_token&refresh_token=a%20b")
def renewal_request(data):
    assert isinstance(issuer.read_form(data.decode(errors="replace")), dict)
