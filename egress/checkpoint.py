"""The one path out: decide, ask, resolve once, check each address, record, and dial what was checked."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from egress.events import Attempt, Embedder, RouteName
from egress.limits import Limits
from egress.protocols import tls_hello
from egress.refusals import Refusal
from egress.rules.accounts import Account, AccountIndex
from egress.rules.addresses import destination
from egress.rules.hosts import LOCALHOST, UNLISTED, HostPolicy, HostRule, RuleIndex, Verdict, built_in
from egress.rules.names import is_address, normalise
from egress.rules.requests import RequestPolicy
from egress.transport.dial import is_own
from egress.transport.resolver import NameResolver, Unresolved
from egress.transport.upstream import Proxy, Upstream

SHOWN_NAME_LENGTH = 300
# Behind a company's proxy, outside names often do not resolve at all.
COURTESY_LOOKUP_SECONDS = 1


class Target(NamedTuple):
    """Where a client wants to go. With `tls`, it speaks plain HTTP and the proxy is to add the TLS.

    With `plain`, there is no TLS at all, and mitmproxy serves it for the sake of an account.
    """

    host: str
    port: int
    route: RouteName
    client: Any = None
    tls: bool = False
    plain: bool = False

    def attempt(self, verdict: Verdict) -> Attempt:
        return Attempt("net", self.host, self.port or None, self.route, verdict, self.client)


class Clearance(NamedTuple):
    """A connection that the checkpoint has allowed, with the addresses that may be dialled.

    Through a `proxy`, `addresses` holds the one name or address to ask it for.
    """

    target: Target
    addresses: tuple[str, ...]
    proxy: Proxy | None


class Checkpoint:
    """Applies the policy to each attempt, whichever route it came by, and records the outcome.

    A host is inspected if one of the rule sets in `inspected` allows it.
    """

    def __init__(
        self,
        policy: HostPolicy,
        requests: RequestPolicy,
        embedder: Embedder,
        limits: Limits,
        upstream: Upstream | None,
        inspected: Iterable[Iterable[HostRule]],
        accounts: Iterable[Account],
    ) -> None:
        self.policy, self.requests, self.embedder = policy, requests, embedder
        self.limits, self.upstream = limits, upstream
        self.resolver = NameResolver(embedder.look_up)
        self.accounts = AccountIndex(accounts)
        self._inspected = [RuleIndex(rules) for rules in inspected]

    def inspected(self, host: str, port: int) -> bool:
        return any(index.allows(host, port) for index in self._inspected)

    def refuse(self, attempt: Attempt, answer: Any = None, status: int = 403) -> Refusal:
        """Record a denial, and give the exception that reports it."""
        try:  # noqa: SIM105
            self.embedder.record(attempt, False, answer)
        except Exception:
            pass  # It is refused all the same.
        return Refusal(attempt, status)

    def refuse_text(self, target: Target, rule: str, reason: str, status: int = 400) -> Refusal:
        """The same, for a target whose host is whatever the client sent."""
        shown = target._replace(host=target.host[:SHOWN_NAME_LENGTH])
        return self.refuse(shown.attempt(built_in(rule, reason)), status=status)

    def permit(self, attempt: Attempt, answer: Any = None) -> None:
        try:
            self.embedder.record(attempt, True, answer)
        except Exception as error:
            raise self.refuse(failed(attempt, "recording it", error), answer) from None

    async def settle(self, attempt: Attempt) -> Any:
        """Raise Refusal unless the verdict, or the answer to it, allows. Gives the answer."""
        allowed, answer = attempt.verdict.action == "allow", None
        if attempt.verdict.action == "ask":
            try:
                allowed, answer = await self.embedder.ask(attempt)
            except Exception as error:
                attempt = failed(attempt, "asking", error)
        if not allowed:
            raise self.refuse(attempt, answer)
        return answer

    def decide(self, target: Target) -> Attempt:
        try:
            return target.attempt(self.policy.decide(target.host, target.port))
        except Exception as error:
            return failed(target.attempt(UNLISTED), "deciding", error)

    def proxy_for(self, target: Target) -> Proxy | None:
        plain = (target.route == "http" or target.port == 80) and not target.tls
        return self.upstream.proxy_for(target.host, target.port, plain) if self.upstream else None

    async def admit(self, target: Target) -> Clearance:
        """Decide on a connection and make exactly one record. Raises Refusal if that is a denial."""
        attempt = self.decide(target)
        answer = await self.settle(attempt)
        proxy = self.proxy_for(target)
        if proxy and not self.known_addresses(target.host):
            await self.check_for_proxy(attempt, answer)
            addresses: tuple[str, ...] = (target.host,)
        else:
            addresses = await self.checked_addresses(attempt, answer)
        self.permit(attempt, answer)
        return Clearance(target, addresses, proxy)

    def known_addresses(self, host: str) -> tuple[str, ...]:
        if fixed := self.policy.fixed_address(host):
            return (fixed,)
        if host == "localhost":
            return "127.0.0.1", "::1"
        return (host,) if is_address(host) else ()

    async def checked_addresses(self, attempt: Attempt, answer: Any) -> tuple[str, ...]:
        addresses = self.known_addresses(attempt.host)
        try:
            addresses = addresses or await self.resolver.resolve(attempt.host, self.limits.resolve)
        except Unresolved as error:
            verdict = built_in("unresolved name", f"looking up {attempt.host} failed: {error}")
            raise self.refuse(attempt._replace(verdict=verdict), answer, status=502) from None
        refusals = self.address_refusals(attempt, addresses)
        if len(refusals) == len(addresses):
            raise self.refuse(attempt._replace(verdict=refusals[addresses[0]]), answer)
        return tuple(address for address in addresses if address not in refusals)

    async def check_for_proxy(self, attempt: Attempt, answer: Any) -> None:
        """The proxy picks the address, so a name that resolves here must have no refused one."""
        try:
            addresses = await self.resolver.resolve(attempt.host, COURTESY_LOOKUP_SECONDS)
        except Unresolved:
            return
        for verdict in self.address_refusals(attempt, addresses).values():
            raise self.refuse(attempt._replace(verdict=verdict), answer)

    def address_refusals(self, attempt: Attempt, addresses: tuple[str, ...]) -> dict[str, Verdict]:
        host, port = attempt.host, attempt.port or 443
        vouched = host == "localhost" or self.policy.fixed_address(host) is not None
        return {
            address: verdict
            for address in addresses
            if (
                verdict := self.policy.address_refusal(
                    host, address, port, not vouched and is_own(destination(address))
                )
            )
        }

    def screen_hello(self, target: Target, data: bytes) -> bool:
        """Whether a tunnel's first bytes are enough to let it go on. Raises Refusal if it may not."""
        if not tls_hello.is_tls(data):
            return True
        try:
            name = tls_hello.server_name(data)
            if name is None or self.may_name(target, name := normalise(name)):
                return True
            verdict = built_in("TLS name mismatch", f"the TLS hello asks for {name}")
        except tls_hello.Incomplete:
            return False
        except ValueError as error:
            verdict = built_in("bad TLS hello", str(error))
        raise self.refuse(target.attempt(verdict))

    def may_name(self, target: Target, name: str) -> bool:
        """A server reached by address may have any name, save one that is denied or must be inspected."""
        if name == target.host or (name in LOCALHOST and target.host in LOCALHOST):
            return True
        if (target.host != "localhost" and not is_address(target.host)) or self.inspected(name, target.port):
            return False
        verdict = self.decide(target._replace(host=name)).verdict
        return verdict.action != "deny" or verdict.cause == "unlisted"


def failed(attempt: Attempt, step: str, error: Exception) -> Attempt:
    return attempt._replace(verdict=built_in("internal error", f"{step} failed: {type(error).__name__}"))
