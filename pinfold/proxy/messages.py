"""What the supervisor and the proxy tell each other. A request's `number` comes back in its reply."""

from typing import Literal, NamedTuple

from egress.events import AttemptKind, RouteName
from egress.rules.accounts import Account, ForgeRequest
from egress.rules.hosts import HostPolicy, HostRule, Verdict
from egress.rules.requests import RequestPolicy
from egress.transport.upstream import Upstream
from fsguard.channel import Broken
from fsguard.events import ProcessInfo
from pinfold.log.record import Answer

Role = Literal["proxy", "direct", "dns_udp", "dns_tcp", "exposed", "gate"]


class HandOver(NamedTuple):
    """To the proxy, with a listener or its channel to the gate. Only "exposed" comes after `Serve`."""

    role: Role


class Rules(NamedTuple):
    """To the proxy, which replies with `Applied` once every later decision follows them."""

    hosts: HostPolicy
    requests: RequestPolicy


class Serve(NamedTuple):
    """To the proxy, once. `egress.server.Egress` explains the options."""

    rules: Rules
    inspected: tuple[tuple[HostRule, ...], ...]
    upstream: Upstream | None
    token: str | None
    only_announced: bool
    real_addresses: bool
    search_domains: tuple[str, ...]
    accounts: tuple[Account, ...] = ()
    preload: bool = False
    simple: tuple[HostRule, ...] = ()
    name_servers: tuple[str, ...] = ()


class Noted(NamedTuple):
    """To the proxy: the denial that it has reported is in the log."""


class Answered(NamedTuple):
    """To the proxy: the reply to `Ask`."""

    number: int
    answer: Answer


class Done(NamedTuple):
    """To the proxy: the reply to its other requests. The one to `StartMitm` comes with a socket."""

    number: int
    values: tuple[str, ...] = ()
    error: str = ""


class Caller(NamedTuple):
    """Who made a connection."""

    process: tuple[ProcessInfo, ...] = ()
    task: str = ""


class Tried(NamedTuple):
    """An `egress.events.Attempt` whose client is known to be a `Caller`."""

    kind: AttemptKind
    host: str
    port: int | None
    route: RouteName
    verdict: Verdict
    client: Caller | None
    method: str
    path: str


class AttemptOutcome(NamedTuple):
    """From the proxy, for the log. After a denial it waits for `Noted`, so the record precedes the error."""

    attempt: Tried
    allowed: bool
    answer: Answer | None


class Ask(NamedTuple):
    """From the proxy: a question for the user."""

    number: int
    attempt: Tried


class VouchRequest(NamedTuple):
    """From the proxy: a request to a forge, which the supervisor decides on and records."""

    number: int
    attempt: Tried
    request: ForgeRequest


class LookUp(NamedTuple):
    """From the proxy: the addresses of an allowed name. The system's resolver needs files and sockets."""

    number: int
    name: str


class ReadRoots(NamedTuple):
    """From the proxy: the certificates by which it verifies servers."""

    number: int


class StartMitm(NamedTuple):
    """From the proxy: a channel to a new mitmproxy process, or to one for the `simple` hosts."""

    number: int
    simple: bool = False


class Applied(NamedTuple):
    """From the proxy: the reply to `Rules`."""


class Problem(NamedTuple):
    """From the proxy: something that the user is told when the run ends."""

    text: str


class Fetch(NamedTuple):
    """From mitmproxy's process: the value of the account with this `number`. The reply is a `Done`."""

    number: int
    refused: bool


class Issue(NamedTuple):
    """From mitmproxy's process: a request to a token endpoint. The `Done` holds a status and a body."""

    number: int
    body: str
    agent: str


TO_PROXY = (HandOver, Serve, Rules, Noted, Answered, Done)
FROM_PROXY = (AttemptOutcome, Ask, VouchRequest, LookUp, ReadRoots, StartMitm, Applied, Problem, Broken)
