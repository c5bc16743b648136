"""Answers DNS queries from the policy. No query is ever forwarded.

For an allowed name's SRV, TXT or MX records the proxy asks anew, by the name and the type alone.
"""

import asyncio
import re
import socket
from collections.abc import Sequence
from typing import Any

from dnslib import AAAA, CLASS, OPCODE, QTYPE, RCODE, RD, RR, A, DNSHeader, DNSRecord

from egress.checkpoint import SHOWN_NAME_LENGTH, Checkpoint, failed
from egress.events import Attempt
from egress.expiring import ExpiringTable
from egress.refusals import Refusal
from egress.rules.hosts import UNLISTED, built_in
from egress.rules.names import is_localhost, normalise
from egress.synthetic import SyntheticAddresses
from egress.transport.records import look_up
from egress.transport.resolver import MOST_LOOKUPS, Unresolved

TTL_SECONDS = 30
UDP_BYTES = 512
MOST_QUERY_BYTES = 1232
SEARCH_SECONDS = 10
REVERSE_ZONES = (".in-addr.arpa", ".ip6.arpa")
RECORD_KINDS = (QTYPE.SRV, QTYPE.TXT, QTYPE.MX)
# As in `_ldap._tcp.corp.example`, which counts as `corp.example` unless a rule covers it.
SERVICE_LABELS = r"\A(?:_[a-z0-9-]{1,20}\.){1,2}"
# A name that the tree makes up carries data to the zone's name server.
MOST_FREE_NAMES, FREE_NAME_SECONDS = 30, 60


def parse_query(packet: bytes) -> DNSRecord | None:
    if len(packet) > MOST_QUERY_BYTES:
        return None
    try:
        query = DNSRecord.parse(packet)
    except Exception:  # dnslib lets more than its own error out, RecursionError among them.
        return None
    return None if query.header.qr else query


def is_granted(attempt: Attempt) -> bool:
    """Whether a rule allows the name or asks about it."""
    verdict = attempt.verdict
    return verdict.action == "allow" or (verdict.action == "ask" and verdict.cause != "unlisted")


class Responder:
    """The DNS responder. An allowed name gets a `synthetic` address, or else its checked real ones."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        synthetic: SyntheticAddresses | None,
        search: Sequence[str],
        servers: Sequence[str],
    ) -> None:
        self.checkpoint, self.synthetic, self.search = checkpoint, synthetic, search
        self.asked: ExpiringTable[str, bool] = ExpiringTable(SEARCH_SECONDS)
        self.servers, self.slots = servers, asyncio.Semaphore(MOST_LOOKUPS)
        self.free_names: dict[str, float] = {}
        self.own_name = socket.gethostname().lower()

    async def respond(self, packet: bytes, client: Any, datagram: bool) -> bytes | None:
        query = parse_query(packet)
        if query is None:
            return None
        reply = DNSRecord(DNSHeader(id=query.header.id, qr=1, aa=1, ra=1, rd=query.header.rd))
        if query.header.opcode != OPCODE.QUERY or len(query.questions) != 1 or query.q.qclass != CLASS.IN:
            reply.header.opcode, reply.header.rcode = query.header.opcode, RCODE.NOTIMP
            return bytes(reply.pack())
        reply.add_question(query.q)
        try:
            found = await self.answer(query.q.qname.label, query.q.qtype, client)
        except Refusal as refusal:
            found = None
            reply.header.rcode = RCODE.SERVFAIL if refusal.status == 502 else RCODE.NXDOMAIN
        else:
            reply.header.rcode = RCODE.NXDOMAIN if found is None else RCODE.NOERROR
        for item in found or ():
            if isinstance(item, bytes):
                kind, data = query.q.qtype, RD
            else:
                kind, data = (QTYPE.AAAA, AAAA) if ":" in item else (QTYPE.A, A)
            if kind == query.q.qtype:
                reply.add_answer(RR(query.q.qname, kind, ttl=TTL_SECONDS, rdata=data(item)))
        return pack(reply, datagram)

    async def answer(self, labels: Sequence[bytes], kind: int, client: Any) -> Sequence[str | bytes] | None:
        """The answer to one query, by the policy: addresses, or the data of other records.

        None is for no such name, as a routine probe has.
        """
        if not labels:
            return None
        name = self.read_name(labels, client)
        if name == "localhost" or (is_localhost(name) and not self.checkpoint.policy.fixed_address(name)):
            return "127.0.0.1", "::1"
        if name.endswith(REVERSE_ZONES):
            return None
        attempt = self.decide(name, client)
        if kind in RECORD_KINDS and attempt.verdict.cause == "unlisted":
            attempt = attempt._replace(verdict=self.decide(re.sub(SERVICE_LABELS, "", name), client).verdict)
        self.asked.put(name, True)
        if not is_granted(attempt) and self.is_probe(name):
            return None
        if attempt.verdict.action == "deny":
            raise self.checkpoint.refuse(attempt)
        if kind in RECORD_KINDS:
            return await self.records(attempt, kind)
        if kind not in (QTYPE.A, QTYPE.AAAA) or (self.synthetic and kind == QTYPE.AAAA):
            return ()
        if self.synthetic:
            if attempt.verdict.action == "allow":  # An `ask` is put when the program connects.
                self.checkpoint.permit(attempt)
            return (self.synthetic.address_for(name),)
        answer = await self.checkpoint.settle(attempt)
        addresses = await self.checkpoint.checked_addresses(attempt, answer)
        self.checkpoint.permit(attempt, answer)
        return addresses

    async def records(self, attempt: Attempt, kind: int) -> Sequence[bytes] | None:
        if not self.has_room_for(attempt.host):
            reason = f"at most {MOST_FREE_NAMES} names a minute that no rule spells out are looked up"
            verdict = built_in("too many names", reason)
            raise self.checkpoint.refuse(attempt._replace(verdict=verdict), status=502)
        answer = await self.checkpoint.settle(attempt)
        self.checkpoint.permit(attempt, answer)
        try:
            async with self.slots:
                return await look_up(attempt.host, kind, self.servers)
        except Unresolved as error:
            verdict = built_in("unresolved name", f"looking up {attempt.host} failed: {error}")
            raise self.checkpoint.refuse(attempt._replace(verdict=verdict), answer, status=502) from None

    def has_room_for(self, name: str) -> bool:
        """Counts the name, unless a rule spells it out or it is counted already."""
        now = asyncio.get_running_loop().time()
        self.free_names = {it: end for it, end in self.free_names.items() if end > now}
        if name in self.free_names or any(rule.host == name for rule in self.checkpoint.policy.rules):
            return True
        if len(self.free_names) < MOST_FREE_NAMES:
            self.free_names[name] = now + FREE_NAME_SECONDS
        return name in self.free_names

    def read_name(self, labels: Sequence[bytes], client: Any) -> str:
        text = ".".join(label.decode(errors="backslashreplace").replace(".", "\\.") for label in labels)
        try:
            return normalise(text)
        except ValueError as error:
            verdict = built_in("bad name", str(error))
            raise self.checkpoint.refuse(
                Attempt("dns", text[:SHOWN_NAME_LENGTH], None, "dns", verdict, client)
            ) from None

    def decide(self, name: str, client: Any) -> Attempt:
        attempt = Attempt("dns", name, None, "dns", UNLISTED, client)
        try:
            return attempt._replace(verdict=self.checkpoint.policy.decide_name(name))
        except Exception as error:
            return failed(attempt, "deciding", error)

    def is_probe(self, name: str) -> bool:
        """This machine's own name, or a search domain behind a name that is allowed or was just asked for."""
        stems = [name.removesuffix(f".{domain}") for domain in self.search if name.endswith(f".{domain}")]
        return self.own_name in (name, *stems) or any(
            self.asked.get(stem) or is_granted(self.decide(stem, None)) for stem in stems
        )


def pack(reply: DNSRecord, datagram: bool) -> bytes | None:
    try:
        packet = bytes(reply.pack())
        if datagram and len(packet) > UDP_BYTES:
            reply.header.tc, reply.rr = 1, []
            packet = bytes(reply.pack())
    except Exception:  # dnslib parses names that it will not write, such as overlong ones.
        reply.questions, reply.rr = [], []
        packet = bytes(reply.pack())
    return packet
