"""Host rules, and the pure decisions that every route shares."""

from collections.abc import Iterable, Iterator, Mapping
from ipaddress import ip_address, ip_network
from typing import Any, Literal, NamedTuple

from egress.rules.addresses import BENCHMARKING, destination, leading_bits, parse_and_classify
from egress.rules.names import (
    is_address,
    is_localhost,
    join_host_port,
    normalise,
    parse_port,
    split_authority,
)

Action = Literal["allow", "ask", "deny"]
# Why a verdict was given: a `rule` decided; a `veto` did, which no grant outranks; nothing names the target,
# so it is `unlisted`; or the check is `built-in`, and no policy changes it.
Cause = Literal["rule", "veto", "unlisted", "built-in"]

STRICTNESS: dict[Action, int] = {"allow": 0, "ask": 1, "deny": 2}
WEB_PORTS = (443, 80)
LOCALHOST = ("localhost", "127.0.0.1", "::1")
OTHER_PORTS = 0


class Verdict(NamedTuple):
    """A decision. `rule` and `source` name its rule, and `reason` explains it.

    All three are worded for people. Code tells one kind of verdict from another by `cause`.
    """

    action: Action
    rule: str
    source: str
    reason: str = ""
    cause: Cause = "rule"
    # The very host that a person's denial names. It wins over a grant that names the same.
    forbids: str = ""


UNLISTED = Verdict("deny", "not listed", "default", cause="unlisted")
UNLISTED_QUESTION = UNLISTED._replace(action="ask")
# Programs probe for such names, which no public host has: a metadata server, a printer, a proxy's script.
LOCAL_SUFFIXES = (".arpa", ".internal", ".invalid", ".local", ".localdomain", ".localhost")


def built_in(rule: str, reason: str) -> Verdict:
    """A denial that no host rule causes, and so none lifts."""
    return Verdict("deny", rule, "built-in", reason, "built-in")


class HostRule(NamedTuple):
    """One entry of a host list.

    `host` is a name, `*.name`, `*`, an address or a CIDR range. No `ports` means every port.
    """

    text: str
    action: Action
    source: str
    reason: str
    builtin: bool
    host: str
    ports: tuple[int, ...]

    @property
    def verdict(self) -> Verdict:
        forbids = self.action == "deny" and not self.builtin and self.ports
        named = rule_text(self.host, self.ports[0]) if forbids else ""
        return Verdict(self.action, self.text, self.source, self.reason, forbids=named)


class Narrowing(NamedTuple):
    """Takes the place of every verdict but a denial, except on the hosts that `exempt` allows."""

    verdict: Verdict
    exempt: tuple[HostRule, ...]


def parse_name_pattern(text: str) -> str:
    """Normalise `name`, `*.name` or `*`. An address counts as a name."""
    if text == "*":
        return text
    name = text.removeprefix("*.")
    if "*" in name or name.startswith("."):
        tail = name.rpartition("*")[2].strip(".") or "example.com"
        raise ValueError(f"a wildcard stands for whole leading labels, as in `*.{tail}`")
    host = normalise(name)
    if name == text:
        return host
    if is_address(host):
        raise ValueError("a range of addresses is written like `192.0.2.0/24`")
    return f"*.{host}"


def patterns_covering(name: str) -> Iterator[str]:
    """The patterns that match a name, most specific first."""
    yield name
    while name := name.partition(".")[2]:
        yield f"*.{name}"
    yield "*"


def parse_range(text: str) -> str:
    written = text.removeprefix("[").removesuffix("]")
    try:
        network = ip_network(written, strict=False)
    except ValueError:
        name = text.partition("/")[0]
        raise ValueError(f"a rule has no path: write `{name}`, or a range like `192.0.2.0/24`") from None
    first = normalise(written.partition("/")[0])
    if ip_address(first).version != network.version:
        raise ValueError("write an IPv4 range in IPv4 form, like `192.0.2.0/24`")
    if ip_address(first) != network.network_address:
        raise ValueError(f"the range starts elsewhere: write `{network}`")
    return first if network.num_addresses == 1 else str(network)


def parse_host_and_ports(text: str) -> tuple[str, tuple[int, ...]]:
    if "://" in text:
        authority = text.partition("://")[2].partition("/")[0].partition("?")[0].rpartition("@")[2]
        raise ValueError(f"a rule names a host, not a URL: write `{authority or 'example.com'}`")
    host, port = split_authority(text)
    pattern = parse_range(host) if "/" in host else parse_name_pattern(host)
    if port is None:
        return pattern, WEB_PORTS
    return pattern, () if port == "*" else (parse_port(port),)


def parse_rule(text: str, action: Action, source: str, reason: str = "", builtin: bool = False) -> HostRule:
    try:
        host, ports = parse_host_and_ports(text)
    except ValueError as error:
        raise ValueError(f"`{text}` is not a host rule: {error}") from None
    return HostRule(text, action, source, reason, builtin, host, ports)


def rule_text(host: str, port: int | None) -> str:
    """The rule that a user would write to allow this host and port."""
    return host if port is None or port in WEB_PORTS else join_host_port(host, port)


def rank(rule: HostRule) -> tuple[bool, bool, int, int, str, str]:
    """Orders rules for one host pattern. Text and source only keep the order of a file from mattering."""
    narrowness = -len(rule.ports)
    return not rule.builtin, bool(rule.ports), narrowness, STRICTNESS[rule.action], rule.text, rule.source


PortTable = dict[int, HostRule]


class RuleIndex:
    """Finds the most specific rule with one look-up for each label, or each prefix length in use."""

    def __init__(self, rules: Iterable[HostRule]) -> None:
        self.names: dict[str, PortTable] = {}
        self.ranges: dict[tuple[int, int, int], PortTable] = {}
        for rule in rules:
            table = self.table_for(rule.host)
            for port in rule.ports or (OTHER_PORTS,):
                table[port] = max(rule, table[port], key=rank) if port in table else rule
        self.lengths = sorted({key[:2] for key in self.ranges}, reverse=True)

    def table_for(self, pattern: str) -> PortTable:
        if pattern in LOCALHOST:
            return self.names.setdefault("localhost", {})
        if "/" not in pattern and not is_address(pattern):
            return self.names.setdefault(pattern, {})
        network = ip_network(pattern)
        prefix = leading_bits(network.network_address, network.prefixlen)
        return self.ranges.setdefault((network.version, network.prefixlen, prefix), {})

    def tables(self, host: str) -> Iterator[tuple[PortTable, bool]]:
        """The tables that match, most specific first, and whether each may do more than deny."""
        if host == "localhost" or is_address(host):
            yield from self.address_tables(host)
            return
        for pattern in patterns_covering(host):
            if pattern in self.names:
                yield self.names[pattern], True

    def address_tables(self, host: str) -> Iterator[tuple[PortTable, bool]]:
        if host in LOCALHOST and "localhost" in self.names:
            yield self.names["localhost"], True
        address, special = parse_and_classify("127.0.0.1" if host == "localhost" else host)
        for version, length in self.lengths:
            if version == address.version and (
                table := self.ranges.get((version, length, leading_bits(address, length)))
            ):
                # Like `*`, a range such as 0.0.0.0/0 does not open the special ranges that it spans.
                yield table, special is None or length >= special.prefix_length
        if "*" in self.names:
            yield self.names["*"], special is None

    def find(self, host: str, port: int) -> HostRule | None:
        for table, may_open in self.tables(host):
            rules = [
                rule
                for rule in (table.get(port), table.get(OTHER_PORTS))
                if rule and (may_open or rule.action == "deny")
            ]
            if rules:
                return rules[0] if len(rules) == 1 else max(rules, key=rank)
        return None

    def allows(self, host: str, port: int) -> bool:
        rule = self.find(host, port)
        return rule is not None and rule.action == "allow"

    def ports(self, host: str) -> set[int]:
        return {port for table, _ in self.tables(host) for port in table}


class HostPolicy:
    """The host rules of a run, and the decisions on a normalised host and on the addresses that it has.

    Each of `vetoes` is judged alone, and nothing reopens what it denies. Outside the allow rules of
    `ceiling`, all is denied. `private` holds the name patterns that may resolve to private addresses, and
    `public_ranges` the private ranges that any name may. `fixed` maps names to addresses. `unlisted_public`
    is the verdict on a host that no rule names, unless it is local or private. With `asks_but`, such a host
    is a question instead of a denial, and so is a port of localhost, but for the names in that set.
    """

    def __init__(
        self,
        rules: Iterable[HostRule],
        vetoes: Iterable[Iterable[HostRule]] = (),
        private: Iterable[str] = (),
        fixed: Mapping[str, str] | None = None,
        ceiling: Iterable[HostRule] | None = None,
        public_ranges: Iterable[str] = (),
        unlisted_public: Verdict = UNLISTED,
        narrowing: Narrowing | None = None,
        asks_but: frozenset[str] | None = None,
    ) -> None:
        self.rules = tuple(rules)
        self.vetoes = tuple(tuple(veto) for veto in vetoes)
        self.private = frozenset(private)
        self.fixed = dict(fixed or {})
        self.ceiling = None if ceiling is None else tuple(ceiling)
        self.public_ranges = tuple(public_ranges)
        self.unlisted_public, self.narrowing, self.asks_but = unlisted_public, narrowing, asks_but
        self._rules = RuleIndex(self.rules)
        self._vetoes = [RuleIndex(veto) for veto in self.vetoes]
        self._ceiling = None if self.ceiling is None else RuleIndex(self.ceiling)
        self._exempt = RuleIndex(narrowing.exempt if narrowing else ())
        self._public_ranges = [ip_network(text) for text in self.public_ranges]

    def replace(self, **changes: Any) -> "HostPolicy":
        names = HostPolicy.__init__.__annotations__.keys() - {"return"}
        return HostPolicy(**{name: getattr(self, name) for name in names} | changes)

    def decide(self, host: str, port: int) -> Verdict:
        verdict = self._decide_by_rules(host, port)
        if self.narrowing and verdict.action != "deny" and not self._exempt.find(host, port):
            return self.narrowing.verdict
        return verdict

    def decide_name(self, host: str) -> Verdict:
        """The most lenient verdict on any port, which is all that a DNS query can be judged by."""
        indexes = filter(None, (*self._vetoes, self._ceiling, self._exempt))
        named = self._rules.ports(host).union(*(index.ports(host) for index in indexes))
        verdicts = (self.decide(host, port) for port in (*WEB_PORTS, *sorted(named.difference(WEB_PORTS))))
        return min(verdicts, key=lambda verdict: (STRICTNESS[verdict.action], not self._narrowed(verdict)))

    def is_listed(self, host: str, port: int) -> bool:
        return self._rules.find(host, port) is not None

    def fixed_address(self, host: str) -> str | None:
        return self.fixed.get(host)

    def address_refusal(self, host: str, address: str, port: int, own: bool = False) -> Verdict | None:
        """Why an allowed host may not be reached at `address`. `own` says that it is this machine's.

        This is the defence against SSRF and DNS rebinding: whoever controls an allowed name can point it
        at any address.
        """
        for spelling in dict.fromkeys((address, destination(address))):
            for index in (*self._vetoes, self._rules):
                rule = index.find(spelling, port)
                if rule and rule.action == "deny" and rule.host != "*":
                    cause: Cause = "rule" if index is self._rules else "veto"
                    return rule.verdict._replace(reason=rule.reason or f"{host} is at {address}", cause=cause)
        if self.fixed.get(host) == address or (host == "localhost" and address in LOCALHOST):
            return None
        parsed, special = parse_and_classify(address)
        if (special is None and not own) or self._is_listed_address(host, address, port):
            return None
        if special is None or (own and special.internal):
            return built_in("own address", f"{address} is this machine's own address")
        if not special.internal:
            fix = "to reach it, give the name a fixed address in network.hosts"
        elif not self.private.isdisjoint(patterns_covering(host)) or (
            host != address and any(parsed in each for each in self._public_ranges)
        ):
            return None
        elif special is BENCHMARKING:
            fix = 'if a VPN gives such answers, set network.public_ranges = ["198.18.0.0/15"]'
        else:
            fix = "to reach it, list the name in network.private"
        return built_in(f"{special.name} address", f"{host} resolves to {address}; {fix}")

    def _narrowed(self, verdict: Verdict) -> bool:
        return self.narrowing is not None and verdict == self.narrowing.verdict

    def _decide_by_rules(self, host: str, port: int) -> Verdict:
        for veto in self._vetoes:
            rule = veto.find(host, port)
            if rule and rule.action == "deny":
                return rule.verdict._replace(cause="veto")
        rule = self._rules.find(host, port)
        if rule and rule.action == "deny":
            return rule.verdict
        if self._ceiling and not self._ceiling.find(host, port):
            source = self.ceiling[0].source if self.ceiling else "managed policy"
            reason = "only the hosts listed there can be allowed"
            return Verdict("deny", "outside the ceiling", source, reason, "veto")
        if rule:
            return rule.verdict
        verdict = self.unlisted_public if self._may_be_public(host) else UNLISTED
        return UNLISTED_QUESTION if verdict == UNLISTED and self._is_worth_asking(host) else verdict

    def _is_worth_asking(self, host: str) -> bool:
        """Not where a yes would be in vain, as for a private address."""
        if self.asks_but is None or host in self.asks_but:
            return False
        if host == "localhost" or host in self.fixed or not self.private.isdisjoint(patterns_covering(host)):
            return True
        return self._may_be_public(host) and (
            is_address(host) or ("." in host and not host.endswith(LOCAL_SUFFIXES))
        )

    def _may_be_public(self, host: str) -> bool:
        """Any other name is refused later, once it has resolved to a private address."""
        if is_address(address := self.fixed.get(host, host)):
            return parse_and_classify(address)[1] is None
        return not is_localhost(host) and self.private.isdisjoint(patterns_covering(host))

    def _is_listed_address(self, host: str, address: str, port: int) -> bool:
        """Whether a rule names the address itself. An `ask` was answered only if that was the target."""
        rule = self._rules.find(address, port)
        if rule is None or rule.host == "*":
            return False
        return host == address or self._decide_by_rules(address, port).action == "allow"
