"""Where each of the user's credentials may be sent."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from egress.rules.hosts import HostRule, RuleIndex
from egress.rules.requests import LITERAL_STAR, Segments, folded, readings

# Servers store other headers, such as Content-Type or User-Agent, and show them again later.
CREDENTIAL_HEADERS = r".*(auth|key|token|secret|password|credential|cookie).*"

Header = tuple[bytes, bytes]
# What a request shows: no credential, a stand-in for the user's own, or another.
Shown = Literal["nothing", "stand-in", "other"]
Body = Literal["", "push", "download", "upload", "graphql", "unreadable", "turned away"]


class Account(NamedTuple):
    """The requests that get one credential. Its value is kept elsewhere.

    They go to `hosts`, under one of the prefixes in `paths`, if any, and by TLS unless `plain`. The value
    replaces `stand_in` in the headers whose names match `headers`. With `sets`, it is instead the whole text
    of that header, on a request that carries the stand-in or, if there is no stand-in, lacks the header.
    One that `replaces` sets it on every request.

    At the hosts of an `exclusive` account, a credential must be a stand-in, or `known` to the tree with the
    user's consent. If one is `required`, a request without any may only read. A POST to an account that
    `issues` tokens is answered by the supervisor.
    At those of a `forge`, the supervisor has the last word on each request, and may name one more account.
    """

    name: str
    hosts: tuple[HostRule, ...]
    stand_in: str = ""
    headers: str = CREDENTIAL_HEADERS
    paths: tuple[str, ...] = ()
    sets: str = ""
    plain: bool = False
    exclusive: bool = False
    required: bool = False
    known: tuple[str, ...] = ()
    issues: bool = False
    forge: bool = False
    replaces: bool = False


# What such a further account is like.
SIGNER = Account("git or gh", (), sets="authorization")


class ForgeRequest(NamedTuple):
    """What the supervisor is told of a request, beside its method and host. `target` has the query.

    It is first told with no `body`. If that matters, it is told again: `body` then says what kind of thing
    was found there, and `items` lists the refs, the GraphQL operations or the reason why it is unreadable.
    """

    tls: bool
    target: str
    shows: Shown
    body: Body = ""
    items: tuple[str, ...] = ()


class AccountIndex:
    """Finds the accounts that a connection may use, each under its number in the run."""

    def __init__(self, accounts: Iterable[Account]) -> None:
        self._entries = [(RuleIndex(account.hosts), account) for account in accounts]

    def at(self, host: str, port: int, *, tls: bool = True) -> dict[int, Account]:
        return {
            number: account
            for number, (hosts, account) in enumerate(self._entries)
            if hosts.allows(host, port) and (tls or account.plain)
        }


def starts_with(path: Segments, prefix: Segments) -> bool:
    """A `*` in the prefix stands for one segment. npm spells a scope's package `@scope%2fname`."""
    return len(path) >= len(prefix) and all(
        b in (a, LITERAL_STAR) or (b[:1] == "@" and a.startswith(f"{b}/"))
        for a, b in zip(path, prefix, strict=False)
    )


def depth(account: Account, target: str) -> int | None:
    """How many segments the longest of its prefixes has that holds this path however it is read, if any."""
    if not account.paths:
        return 0
    try:
        paths = readings(target.partition("?")[0])
        prefixes = [readings(prefix)[0] for prefix in account.paths]
    except ValueError:
        return None
    # GitLab's `/projects/group%2Fapp` is one segment as written, and two with the slash.
    pairs = [(prefix, tuple(it for part in prefix for it in part.split("/"))) for prefix in prefixes]
    return max(
        (len(pair[0]) for pair in pairs if all(map(starts_with, paths, pair))),
        default=None,
    )


def issuer(accounts: Mapping[int, Account], method: str, target: str) -> int | None:
    """The account whose token endpoint a server could take this request to be for, if any."""
    found = [number for number, it in accounts.items() if it.issues and method.upper() == "POST"]
    try:
        path = folded(readings(target.partition("?")[0])[1]) if found else ()
    except ValueError:
        return found[0]
    return next((it for it in found if path == folded(readings(accounts[it].paths[0])[1])), None)
