"""srt's request lists as `[[http]]` tables. From its command line srt asks nobody, so an ask is a denial."""

import re
from typing import Any, NamedTuple

from egress.rules.hosts import HostPolicy, parse_rule, patterns_covering
from egress.rules.names import split_authority
from pinfold.srt.reading import SrtRequest, SrtValues, excluded_domains, unenforceable

Table = dict[str, Any]


class Tables(NamedTuple):
    """srt's request lists as `[[http]]` tables, and the whole hosts that they deny.

    Each list belongs in a layer of its own, since `write_denials` makes exceptions for reading.
    """

    grants: list[Table]
    denials: list[Table]
    write_denials: list[Table]
    denied_hosts: list[dict[str, str]]


def any_port(host: str) -> str:
    return host if split_authority(host)[1] else f"{host}:*"


def granted_path(path: str) -> str:
    """A glob that grants matches exactly, and a plain path covers what lies beneath it."""
    return f"/{path}" if "*" in path else f"/{path}".rstrip("/") + "/**"


def denied_paths(path: str) -> list[str]:
    """The patterns for a path that srt denies. There `*` crosses slashes, and `/a` covers `/a.json`."""
    names = re.sub(r"\*+", "*", path.removesuffix("/**")).strip("/")
    if names in ("", "*"):
        return ["/**"]
    spelt = "".join(
        "/**" if name == "*" else "/**" * name.startswith("*") + f"/{name}" + "/**" * name.endswith("*")
        for name in names.split("/")
    )
    return [spelt] if spelt.endswith("/**") else [f"{spelt}/**", f"{spelt}.*/**"]


def listed(values: SrtValues, source: str, *names: str) -> list[tuple[str, str, str]]:
    """The host rule, the path and the reason of each entry."""
    found = []
    for name in names:
        request: SrtRequest
        for request in values.get(f"network.{name}", ()):
            host, _, path = request.target.partition("/")
            what = f"`{request.target}` in network.{name}"
            if request.conditional:
                raise unenforceable(source, f"the `when` or `unless` of {what}")
            if re.search(r"[?\[]|[^/*]\*+[^/*]", path):
                raise unenforceable(source, what, "Use `*` only at the start or the end of a segment.")
            found.append((any_port(host), path, request.reason))
    return found


def is_wholly_allowed(host: str, values: SrtValues) -> bool:
    allowed = HostPolicy(
        parse_rule(any_port(it), "allow", "") for it in values.get("network.allowedDomains", ())
    )
    rule = parse_rule(host, "allow", "")
    # No rule names port 0, and no host is called `*`, so only a rule that is as wide can match these.
    return allowed.decide(rule.host, rule.ports[0] if rule.ports else 0).action == "allow"


def denial(host: str, path: str, reason: str) -> Table:
    return {"host": host, "deny": [{"match": f"* {it}", "reason": reason} for it in denied_paths(path)]}


def refuse_excluded(tables: list[Table], values: SrtValues, source: str) -> None:
    """Refuse request rules for a host in `excludeDomains`: they need the inspection that it forbids."""
    for host in (parse_rule(table["host"], "allow", "").host for table in tables):
        for name in excluded_domains(values):
            if name in patterns_covering(host) or host in patterns_covering(name):
                what = f"request rules for {host}, as network.tlsTerminate.excludeDomains has {name}"
                raise unenforceable(source, what, "Remove it from one of the two.")


def tables(values: SrtValues, source: str) -> Tables:
    """Translate the request lists. Raises ValueError for a bad host."""
    grants = [
        {"host": host, "allow": [f"{method} {granted_path(path)}"]}
        for name, method in (("allowRead", "GET"), ("allowWrite", "*"))
        for host, path, _ in listed(values, source, name)
    ]
    has_grants, write_denials = bool(grants), []
    for host, path, reason in listed(values, source, "denyWrite", "askWrite"):
        # "Any method but GET" can be written only as a denial with an exception, which is a grant too.
        if has_grants or not is_wholly_allowed(host, values):
            advice = "It can where allowedDomains covers the host, and allowRead and allowWrite are empty."
            raise unenforceable(source, f"network.denyWrite or askWrite for {host}", advice)
        grants.append({"host": host, "allow": ["* /**"]})
        write_denials.append(
            {**denial(host, path, reason), "allow": [f"GET {it}" for it in denied_paths(path)]}
        )
    closed = listed(values, source, "denyRead", "askRead")
    denials = [denial(*entry) for entry in closed if entry[1]]
    refuse_excluded([*grants, *denials], values, source)
    return Tables(
        grants,
        denials,
        write_denials,
        [{"match": host, "reason": reason} for host, path, reason in closed if not path],
    )
