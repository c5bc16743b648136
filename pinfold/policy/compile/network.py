"""Compiles what the proxy enforces: host rules, `[[http]]`, `[[secrets]]` and `network.upstream`.

No secret's value is read here.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from ipaddress import ip_network

from egress.rules.addresses import classify
from egress.rules.hosts import (
    STRICTNESS,
    Action,
    HostPolicy,
    HostRule,
    parse_name_pattern,
    parse_rule,
    patterns_covering,
)
from egress.rules.names import is_address, normalise
from egress.rules.requests import (
    RequestPolicy,
    RequestRule,
    RequestTable,
    parse_inspected_host,
    parse_request_rule,
)
from fsguard.rules import globs
from pinfold.policy.compile.filesystem import PathCompiler
from pinfold.policy.keys import Entry
from pinfold.policy.layers import Layer, compile_entries, setting, vetoes, without_answered
from pinfold.policy.patterns import floats
from pinfold.policy.settings import AfterSecretRead, ProxySettings, SecretSource

ACTIONS: tuple[Action, ...] = ("allow", "ask", "deny")
VPN_CLASSES = ("benchmarking", "private", "carrier-grade NAT", "unique-local")


def host_rule(action: Action, layer: Layer, entry: Entry) -> HostRule:
    return parse_rule(entry.match, action, layer.source, entry.reason, layer.builtin)


def ceiling_rule(layer: Layer, entry: Entry) -> HostRule:
    return parse_rule(entry.match, "allow", layer.source)


def name_pattern(text: str) -> str:
    try:
        return parse_name_pattern(text)
    except ValueError as error:
        raise ValueError(f"`{text}` is not a name such as `*.corp.example`: {error}") from None


def public_range(layer: Layer, entry: Entry) -> str:
    """A range from which a VPN answers for public names, in canonical CIDR form."""
    try:
        network = ip_network(entry.match)
    except ValueError as error:
        raise ValueError(f"`{entry.match}` is not a range such as `198.18.0.0/15`: {error}") from None
    kind = classify(network.network_address)
    is_inside = kind and kind.version == network.version and network.prefixlen >= kind.prefix_length
    if not (kind and is_inside and kind.name in VPN_CLASSES):
        raise ValueError(
            f"`{entry.match}` must lie within a range of one of these kinds: {', '.join(VPN_CLASSES)}"
        )
    return str(network)


def fixed_address(layer: Layer, entry: Entry) -> tuple[str, str]:
    try:
        name, address = normalise(entry.match), normalise(entry.detail("value"))
    except ValueError as error:
        raise ValueError(f"`{entry.match}`: {error}") from None
    if is_address(name) or not is_address(address):
        raise ValueError(f'`{entry.match}`: an entry gives a name its address, as in "api.test" = "10.0.0.5"')
    return name, address


def answers_host(grant: HostRule, question: HostRule) -> bool:
    """Whether a saved grant covers a question's host and ports, and so replaces it."""
    covers_ports = not grant.ports or (bool(question.ports) and set(question.ports) <= set(grant.ports))
    return (grant.action, question.action, grant.host) == ("allow", "ask", question.host) and covers_ports


def host_policy(layers: Sequence[Layer]) -> HostPolicy:
    rules = [
        pair
        for action in ACTIONS
        for pair in compile_entries(layers, f"network.{action}", partial(host_rule, action))
    ]
    rules = without_answered([*rules, *opened_hosts(layers)], answers_host)
    ranges = (found for _, found in compile_entries(layers, "network.public_ranges", public_range))
    ceiling = [rule for _, rule in compile_entries(layers, "managed.hosts", ceiling_rule)]
    return HostPolicy(
        [rule for _, rule in rules],
        vetoes(rules, lambda rule: rule.action == "deny"),
        [
            name
            for _, name in compile_entries(layers, "network.private", lambda _, it: name_pattern(it.match))
        ],
        dict(pair for _, pair in compile_entries(layers, "network.hosts", fixed_address)),
        ceiling if any("managed.hosts" in layer.values for layer in layers) else None,
        public_ranges=tuple(dict.fromkeys(ranges)),
    )


def after_secret_read(layers: Sequence[Layer]) -> AfterSecretRead:
    """Compile `network.after_secret_read`. If the managed policy sets it, only that can exempt a host."""
    action, source = setting(layers, "network.after_secret_read")
    exempt = list(compile_entries(layers, "network.after_secret_read_allow", partial(host_rule, "allow")))
    if any(layer.owner == "managed" and "network.after_secret_read" in layer.values for layer in layers):
        exempt = [(layer, rule) for layer, rule in exempt if layer.owner == "managed"]
    return AfterSecretRead(action, source, HostPolicy(rule for _, rule in exempt))


def exposed_ports(layers: Sequence[Layer]) -> tuple[int | str, ...]:
    listed = {entry.match for layer in layers for entry in layer.entries("network.expose")}
    return (
        *sorted(int(it) for it in listed if it.isdigit()),
        *sorted(it for it in listed if not it.isdigit()),
    )


def request_table(layer: Layer, entry: Entry) -> RequestTable:
    """Compile an entry of `[[http]]`: one rule, or the table's denial of all that it does not list."""
    rules = (
        parse_request_rule(entry.detail(action), action, layer.source, entry.reason, layer.builtin)
        for action in STRICTNESS
        if entry.detail(action)
    )
    host = parse_inspected_host(entry.match, layer.source, layer.builtin)
    return RequestTable(host, tuple(rules), complete=not entry.detail("deny"))


def opened_hosts(layers: Sequence[Layer]) -> list[tuple[Layer, HostRule]]:
    """The hosts that `[[http]]` tables allow.

    A table that only denies opens nothing: it narrows a host that some other rule allows.
    """
    opened = {
        (index, table.host): layer
        for index, layer in enumerate(layers)
        for _, table in compile_entries([layer], "http", request_table)
        if any(rule.action != "deny" for rule in table.rules)
    }
    return [(layer, host) for (_, host), layer in opened.items()]


def answers_request(grant: RequestTable, question: RequestTable) -> bool:
    """Whether a saved grant names the same request as a question, and so replaces it."""

    def place(table: RequestTable, rule: RequestRule) -> tuple[object, ...]:
        return table.host.host, table.host.ports, rule.method, rule.segments

    return any(
        (granted.action, asked.action) == ("allow", "ask") and place(grant, granted) == place(question, asked)
        for granted in grant.rules
        for asked in question.rules
    )


def request_policy(layers: Sequence[Layer]) -> RequestPolicy:
    tables = without_answered(list(compile_entries(layers, "http", request_table)), answers_request)
    return RequestPolicy(
        [table for _, table in tables],
        vetoes(tables, lambda table: any(rule.action == "deny" for rule in table.rules)),
    )


def unasked_requests(layers: Sequence[Layer]) -> RequestPolicy:
    """Compile `accounts.allow`, each entry of which is a host and a request rule."""

    def table(layer: Layer, entry: Entry) -> RequestTable:
        host, _, request = entry.match.partition(" ")
        if " " not in request.strip():
            raise ValueError(
                f"`{entry.match}`: write a host, a method and a path: `api.github.com POST /gists`"
            )
        rule = parse_request_rule(request, "allow", layer.source, entry.reason)
        return RequestTable(parse_inspected_host(host, layer.source), (rule,), complete=False)

    return RequestPolicy(found for _, found in compile_entries(layers, "accounts.allow", table))


def hiding_layers(layers: Sequence[Layer]) -> Iterator[Layer]:
    """Layers that hide each secret's file. They count as managed, so that no rule reopens it."""
    for layer in layers:
        files = [file for entry in layer.entries("secrets") if (file := entry.detail("file"))]
        hidden = [Entry(f"./{file}" if floats(file) else file, "it holds a secret") for file in files]
        if hidden:
            yield Layer(layer.source, "managed", layer.base, {"filesystem.deny_read": tuple(hidden)})


def secret_file(paths: PathCompiler, layer: Layer, text: str) -> str:
    route = paths.grant(layer, "secrets", text)
    if route is None:
        raise ValueError(f"`{text}` leads through a link that a sandbox can change. Name the file itself.")
    path, is_whole = globs.base(route.target)
    if not is_whole:
        raise ValueError(f"`{text}`: a secret's file is named by its path, without wildcards")
    return os.fsdecode(path)


def secret_hosts(layer: Layer, entry: Entry) -> tuple[HostRule, ...]:
    """Allow rules for the hosts that get a secret, and deny rules for the exceptions within their wildcards.

    A host that an exception covers whole is left out, so every exception that remains is the more specific.
    """
    excepted = [name_pattern(name) for name in entry.detail("except") or ()]
    listed = (parse_inspected_host(host, layer.source, layer.builtin) for host in entry.detail("hosts"))
    hosts = [rule for rule in listed if set(excepted).isdisjoint(patterns_covering(rule.host))]
    if not hosts:
        raise ValueError(f"every host of ${entry.match} is excluded, so it could be sent nowhere")
    inside = (name for name in excepted if any(rule.host in patterns_covering(name) for rule in hosts))
    return (*hosts, *(parse_rule(f"{name}:*", "deny", layer.source) for name in inside))


def secret_sources(layers: Sequence[Layer], paths: PathCompiler) -> Iterator[tuple[SecretSource, bool]]:
    """Each source, and whether it is optional. Of those for one variable, the last layer's wins."""

    def build(layer: Layer, entry: Entry) -> tuple[SecretSource, bool]:
        file = entry.detail("file")
        source = SecretSource(
            entry.match,
            secret_hosts(layer, entry),
            entry.detail("headers") or (),
            secret_file(paths, layer, file) if file else "",
            entry.detail("command") or (),
            layer.source,
            entry.detail("lifetime") or 0,
        )
        return source, bool(entry.detail("optional"))

    return iter({pair[0].variable: pair for _, pair in compile_entries(layers, "secrets", build)}.values())


def upstream(layers: Sequence[Layer]) -> str | None:
    urls = [entry.reason for layer in layers for entry in layer.entries("network.upstream")]
    return urls[-1] if urls else None


def proxy_settings(layers: Sequence[Layer], paths: PathCompiler, environ: Mapping[str, str]) -> ProxySettings:
    secrets = [
        source
        for source, optional in secret_sources(layers, paths)
        if not optional or (os.path.exists(source.file) if source.file else environ.get(source.variable))
    ]
    return ProxySettings(upstream(layers), request_policy(layers), tuple(secrets))
