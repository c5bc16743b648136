"""What the proxy reads, from the sandbox and from servers, and its rules. No target uses the network."""

import asyncio
import contextlib
import functools
import gzip
import json
import re
import ssl
import zlib
from unittest import mock
from urllib.parse import parse_qsl

import h11
from dnslib import QTYPE, RR, DNSQuestion, DNSRecord

from egress import dns, forward
from egress.checkpoint import Checkpoint
from egress.inspect import roots, secrets
from egress.inspect.mitm import bodies, simple, tickets
from egress.limits import Limits
from egress.protocols import fields, git, graphql, http, socks, tls_hello
from egress.rules import hosts, names, pushes, requests, strangers
from egress.rules.accounts import Account
from egress.rules.github import operations
from egress.synthetic import SyntheticAddresses
from egress.transport import records, upstream
from egress.transport.stream import Stream
from tests.egress.harness import Recorder, in_records, policy
from tests.fuzz.targets import loaded, seeds, splits, text

ID = b"1" * 40
SECRET = b"dummy-real-value"
HELLO = bytes.fromhex("16030100410100003d0303" + "00" * 32 + "000002c02f0100" + "0012" + "0000000e000c000009")


class Recording(Stream):
    """Receives these pieces, and keeps what it is `sent`."""

    def __init__(self, pieces=()):
        super().__init__(None)
        self.pieces, self.sent = [it for it in reversed(pieces) if it], b""

    async def receive(self, most=1 << 16):
        piece = self.pieces.pop() if self.pieces else b""
        self.pieces += filter(None, [piece[most:]])
        return piece[:most]

    async def send(self, data):
        self.sent += data


def finish(coroutine):
    """The result of one that never waits."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("it waits")


@functools.cache
def runner():
    return asyncio.Runner(loop_factory=asyncio.new_event_loop)


def head_of(data):
    """As the proxy cuts it off a stream."""
    data += b"\r\n\r\n"
    return data[: http.HEAD_END.search(data).end()]


@seeds(b"POST http://ok.test:80/a?b HTTP/1.1\r\nHost: ok.test\r\nContent-Length: 3\r\n\r\n")
def request_head(data):
    head = head_of(data)
    with contextlib.suppress(ValueError):
        request = http.parse_request(http.split_request_line(head), head)
        # The proxy writes these out again, so none may begin a line of its own.
        parts = (request.line.method, request.line.path, *(part for pair in request.headers for part in pair))
        assert not re.search(rb"[\0\r\n]", b"".join(parts))
        assert request.length >= 0 or request.length == http.CHUNKED


@seeds(
    b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\nConnection: x, content-length\r\nX: y\r\n\r\n",
    b"HTTP/1.1 404 \r\nTransfer-Encoding: chunked\r\nA: b\r\n\r\n",
    b"HTTP/1.0 304 Same\r\nContent-Length: 3\r\n\r\n",
)
def response_head(data):
    """The head that the client gets frames the body as the proxy does."""
    try:
        given = http.parse_response(head_of(data), b"GET")
    except ValueError:
        return
    assert not re.search(rb"[\0\r\n]", given.phrase + b"".join(map(b"".join, given.headers)))
    written = forward.response_head(given, chunked=given.length == http.CHUNKED, last=False)
    again = http.parse_response(written, b"GET")
    assert (again.status, again.length) == (given.status, given.length)


def copied(pieces, as_chunks):
    """The body that is passed on and the bytes that follow it, or None."""
    source, sink = Recording(pieces), Recording()
    try:
        finish(http.copy_body(source, sink, http.CHUNKED, as_chunks))
    except (ValueError, EOFError):
        assert not as_chunks or not by_h11(sink.sent), "a broken body passes for a whole one"
        return None
    return sink.sent, source.take() + b"".join(reversed(source.pieces))


def by_h11(chunks):
    reader, body = h11.Connection(h11.SERVER), b""
    reader.receive_data(b"PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks)
    with contextlib.suppress(h11.RemoteProtocolError):
        while (event := reader.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.EndOfMessage):
                return body, reader.trailing_data[0]
            body += getattr(event, "data", b"")
    return None


@seeds(b"3;a=b\r\nabc\r\nA \r\n0\r\n\r\n12345\r\n0\r\nX: y\r\n\r\nGET")
def chunked_body(data):
    """Any split gives the same body, and h11 finds just that body in what is passed on."""
    whole, *others = (copied(pieces, as_chunks=False) for pieces in splits(data))
    assert others == [whole, whole]
    passed = copied([data], as_chunks=True)
    assert (passed and by_h11(passed[0])) == (whole and (whole[0], b""))


@seeds(b"a dummy-real-value, dummy-real-dummy-real-value\n")
def masked_body(data):
    """Packed or not, and split anywhere, a body keeps its length and loses the secret."""
    for gzipped in (False, True):
        for pieces in splits(gzip.compress(data, mtime=0) if gzipped else data):
            writer = simple.BodyWriter(client := Recording(), [secrets.Swap(b"in", SECRET)], gzipped, False)
            for piece in (*filter(None, pieces), b""):
                finish(writer.send(piece))
            assert client.sent == data.replace(SECRET, b"*" * len(SECRET))


@seeds(b"Basic bWU6c3RhbmQtaW4=", b"Bearer stand-in")
def credential_header(data):
    """A server that echoes the header gives the secret back in no form."""
    sent, undo = secrets.reveal([(b"Authorization", data)], [secrets.Swap(b"stand-in", SECRET)])
    ((_, echo),) = secrets.conceal(sent, undo)
    assert SECRET not in echo and (sent[0][1] == data or echo != sent[0][1])


@seeds({"operation": "upload", "objects": [{"oid": "a", "size": 1}], "x": 1})
def lfs_batch(data):
    async def pieces():
        yield data

    with contextlib.suppress(ValueError):
        assert finish(bodies.whole(bodies.decoded(pieces(), "gzip"))) == zlib.decompressobj(31).decompress(
            data
        )
    try:
        operation, written = bodies.read_batch(data)
    except ValueError:
        return
    assert bodies.read_batch(written) == (operation, written)


@seeds(b"\5\1\0\5\1\0\3\7ok.test\1\xbb", b"\5\1\2\1\1u\5token\5\1\0\1\x7f\0\0\1\0\x50")
def socks5(data):
    def wanted(pieces, token):
        with contextlib.suppress(EOFError, socks.Rejected):
            return finish(socks.handshake(Recording(pieces), token))

    for token in (None, b"token"):
        whole, *others = (wanted(pieces, token) for pieces in splits(data))
        assert others == [whole, whole]
        assert not whole or ((token is None or token in data) and 0 <= whole.port < 65536)


def by_openssl(hello):
    """The names that OpenSSL, as a server, reads in it."""
    context, incoming, seen = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO(), []
    context.sni_callback = lambda _, name, __: seen.append(name)
    incoming.write(hello)
    with contextlib.suppress(ssl.SSLError):
        context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    return seen


@seeds(HELLO + b"a.ok.test", in_records(HELLO + b"a.ok.test", 20))
def tls_records(data):
    """The name is the one that a server reads, whatever follows, and however records divide the hello."""
    try:
        name = tls_hello.server_name(data)
    except (ValueError, tls_hello.Incomplete):
        return
    body = bytes(tls_hello.join_records(data))
    divided = in_records(data[:5] + b"\1" + len(body).to_bytes(3) + body, 7 + data[-1])
    assert name == tls_hello.server_name(data + b"more") == tls_hello.server_name(divided)
    assert "\\" in (name or "") or by_openssl(data) in ([], [name])


def query(name, kind):
    asked = DNSRecord.question(name, kind)
    asked.header.id = 7
    return asked


@seeds(
    *(bytes(query(*it).pack()) for it in (("a.ok.test", "A"), ("_a._tcp.ok.test", "SRV"), ("no.test", "MX")))
)
def dns_query(data):
    """A reply fits a datagram. Only an allowed name has an address, or reaches a name server."""

    async def look_up(name, kind, servers):
        assert re.fullmatch(r"([\w-]+\.)*ok\.test", name)
        return []

    checkpoint = Checkpoint(
        policy(["ok.test", "*.ok.test"], fixed={}), None, Recorder({}), Limits(), None, (), ()
    )
    with mock.patch.object(dns, "look_up", look_up):
        responder = dns.Responder(checkpoint, addresses := SyntheticAddresses(), ["corp.test"], ())
        reply = runner().run(responder.respond(data, None, datagram=True))
    assert not reply or (reply[:2] == data[:2] and reply[2] & 0x80 and len(reply) <= dns.UDP_BYTES)
    assert all(f".{name}".endswith(".ok.test") for name in addresses.addresses)


def answer(zone):
    reply = query("ok.test", "SRV").reply()
    reply.add_answer(*RR.fromZone(zone))
    return bytes(reply.pack())


@seeds(answer("ok.test. 9 IN CNAME b.test.\nb.test. 9 IN SRV 0 5 80 a.ok.test.\nb.test. 9 IN TXT a"))
def dns_answer(data):
    """Each record's data stands alone: a priority, a weight, a port and a name without a pointer."""

    async def exchange(packet, server):
        reply = DNSRecord.parse(packet[:2] + data[2:])
        reply.questions = [DNSQuestion("ok.test", QTYPE.SRV)]
        return reply

    with mock.patch.object(records, "exchange", exchange), contextlib.suppress(records.Unresolved):
        for item in runner().run(records.look_up("ok.test", QTYPE.SRV, ["a name server"])) or ():
            place = 6
            while 0 < item[place] < 64:
                place += 1 + item[place]
            assert item[place:] == b"\0"


@seeds(b"*.ok.test:443", b"[2001:db8::1]:*", b"192.0.2.0/24", "Faß.test.".encode())
def host_rule(data):
    with contextlib.suppress(ValueError):
        hosts.HostPolicy([hosts.parse_rule(text(data), "allow", "")]).decide("example.com", 443)
    try:
        name = names.normalise(text(data))
    except ValueError:
        return
    assert names.normalise(name) == name and re.fullmatch(r"[a-z0-9_.:-]+", name)


@seeds(b"GET /repos/*/a%2Fb/**\n/repos/me/a%2Fb/c?d=e")
def request_rule(data):
    written, _, target = text(data).partition("\n")
    try:
        rule = requests.parse_request_rule(written, "allow", "")
    except ValueError:
        return
    table = requests.RequestTable(requests.parse_inspected_host("ok.test", ""), (rule,))
    verdict = requests.RequestPolicy([table]).decide("ok.test", 443, "GET", target)
    assert verdict.action == "deny" or "/../" not in target.partition("?")[0]


@seeds(b"agent/*", b"refs/tags/v1.0")
def push_rule(data):
    with contextlib.suppress(ValueError):
        assert re.fullmatch(r"refs/[^\0- ]+", pushes.parse_push_rule(text(data), "")[0])


@seeds(b"http://me:p%40ss@proxy.test:3128/", b".corp.test:80, 192.0.2.0/24 [2001:db8::1]")
def upstream_proxy(data):
    for entry in upstream.parse_bypass(text(data)):
        entry.covers("192.0.2.1", 80)
    with contextlib.suppress(ValueError):
        assert re.fullmatch(rb"(Basic [\w+/=]+)?", upstream.parse_proxy(text(data)).authorization)


@seeds(git.packet(b"%s %s refs/heads/a\0 report-status push-options" % (ID, ID)) + b"0000" + b"0005o0000")
def push_start(data):
    try:
        push = git.PushReader().read(data)
    except ValueError:
        return
    if push:
        reader = git.PushReader()
        assert not any(reader.read(data[:end]) for end in range(push.length))
        assert reader.read(data[: push.length] + b"PACK") == push
        assert all(re.fullmatch(r"refs/[^\0- ]+", update.ref) for update in push.updates)
        assert git.refusal(push, {})


@seeds(
    {
        "query": 'query($o: String = "me") { a: repository(owner: $o, name: "app") { ...f } } '
        "fragment f on Repository { id }",
        "variables": {"o": "me"},
    },
    {
        "query": "mutation M($i: CreateIssueInput!) { createIssue(input: $i) { issue { id } } }",
        "variables": {"i": {"repositoryId": "R_1", "title": "a"}},
        "operationName": "M",
    },
)
def graphql_request(data):
    try:
        parsed, rewritten = graphql.read(data)
        uses = operations.uses(parsed)
    except ValueError:
        return
    assert operations.uses(graphql.read(rewritten)[0]) == uses


@seeds(
    roots.as_pem(b"\x30\x82\0\x09\x30\x82\0\5\xa0\3\2\1\2").encode()
    + b"\x30\x82\0\x09\x30\x82\0\5\xa0\3\2\1\2"
)
def certificate_bundle(data):
    """A private key that lies beside the certificates is not taken for one."""
    key = b"\n" + roots.as_pem(SECRET * 3).replace("CERTIFICATE", "PRIVATE KEY").encode()
    for der in roots.certificates_in(data[: len(data) // 2] + key + data[len(data) // 2 :]):
        assert SECRET not in der and list(roots.certificates_in(roots.as_pem(der).encode())) == [der]


@seeds(
    {"key": "a", "b": {"c": 1}},
    b"a=b&api%5Fkey=c+d",
    b'--a\r\nContent-Disposition: form-data; name="key"\r\n\r\nb',
)
def body_fields(data):
    """No field is missed that Python's own readers of JSON and of forms find."""
    with contextlib.suppress(ValueError):
        list(fields.fields("multipart/form-data", data))
        found = {(name, value) for name, value, _ in fields.fields("", data)}
        if isinstance(document := loaded(data), dict):
            assert {name for name, it in document.items() if isinstance(it, str)} <= {it for it, _ in found}
        if data.isascii() and b";" not in data:
            assert set(parse_qsl(data.decode())) <= found


ACTION = {"href": "https://ok.test/a?b=c", "header": {"Authorization": "Bearer a", "Accept": "b"}}


@seeds(
    {
        "objects": [
            {"actions": {"download": ACTION}},
            {"_links": {"upload": ACTION | {"href": "http://a.test/"}}},
        ]
    }
)
def lfs_batch_answer(data):
    """No action keeps a token."""
    written, _ = tickets.Tickets(lambda it: it.host == "ok.test").conceal(data, is_users=True)
    for each in json.loads(written)["objects"] if written else ():
        for action in filter(None, (each.get("actions") or {}).values()):
            value = (action.get("header") or {}).get("Authorization")
            assert not value or value.startswith(tickets.PREFIX) or re.fullmatch(tickets.SIGNATURE, value)


@seeds(b"/a\0" + tickets.PREFIX.encode() + b"A" * 60)
def lfs_ticket(data):
    """Only a ticket that was issued is redeemed."""
    target, _, header = text(data).partition("\0")
    assert (
        tickets.Tickets(bool).redeem(tickets.WebOrigin(True, "ok.test", 443), "GET", target, header) is None
    )


@seeds(
    b"/v1/messages?beta=true\nx-api-key:own\ncookie:__cf_bm=1",
    b"/\n\x84-api-key:other",
    b"/a?k%65y=1\nauthorization:Basic dTpw",
)
def foreign_credentials(data):
    """Whatever else a request has, a stranger's token in it is found."""
    target, *lines = data.split(b"\n")
    headers = [line.partition(b":")[::2] for line in lines]
    accounts = {0: Account("model", (), "own", exclusive=True, required=True)}
    strangers.foreign_credential(accounts, "POST", text(target), headers)
    assert strangers.foreign_credential(accounts, "POST", text(target), [*headers, (b"X-Api-Key", b"other")])
    assert strangers.foreign_credential(accounts, "GET", f"{text(target)}?&access_token=other", headers)
    assert strangers.foreign_field(accounts, [(text(data), text(data), True), ("api_key", "other", False)])
