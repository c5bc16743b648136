"""Compiles `accounts.*`: where an agent's keys may be sent, and where its sign-in is kept."""

import os
import re
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from egress.rules.hosts import HostRule, parse_rule
from egress.rules.requests import RequestTable, parse_inspected_host, parse_request_rule
from pinfold.policy.compile.agents import outside_path
from pinfold.policy.compile.environment import name_matcher, offered
from pinfold.policy.keys import Entry
from pinfold.policy.layers import Layer, compile_entries, matches
from pinfold.policy.settings import AgentAccounts, Provider, SignInLayout
from pinfold.policy.site import Site

_CREDENTIAL_NAME = r"(?i).*(key|token|secret|auth|password|_pat$).*"


def _sign_in(site: Site, layer: Layer, fields: dict[str, str]) -> SignInLayout:
    if urlsplit(fields["url"]).scheme != "https":
        raise ValueError("a sign-in's `url` starts with https://")
    parse_inspected_host(urlsplit(fields["url"]).netloc, layer.source)
    layout = SignInLayout(**fields)  # type: ignore[arg-type]
    if layout.keychain and (folder := site.environ.get(layout.keychain_folder)):
        import hashlib

        layout = layout._replace(
            keychain=f"{layout.keychain}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:8]}"
        )
    return layout._replace(
        file=outside_path(site, layer, layout.file),
        locks=tuple(outside_path(site, layer, it) for it in layout.locks),
        write_locks=tuple(outside_path(site, layer, it) for it in layout.write_locks),
    )


def _denials(layer: Layer, hosts: Sequence[HostRule], rules: Sequence[str]) -> Iterator[RequestTable]:
    reason = "it could hand out a credential, or carry another. Do this outside the sandbox"
    parsed = tuple(parse_request_rule(it, "deny", layer.source, reason, layer.builtin) for it in rules)
    return (RequestTable(host, parsed, complete=False) for host in hosts if parsed)


def agent_accounts(site: Site, layers: Sequence[Layer], taken: Sequence[str]) -> AgentAccounts:
    """`taken` are the variables of `[[secrets]]`. Those, and what a person passes by name, stay so."""
    available = offered(layers, site.environ)
    named = {*matches([it for it in layers if not it.builtin], "env.pass"), *matches(layers, "env.set")}

    def build(layer: Layer, entry: Entry) -> Provider:
        fields = dict(entry.details)
        hosts = tuple(parse_inspected_host(it, layer.source, layer.builtin) for it in fields.get("hosts", ()))
        names = fields.get("env", ())
        return Provider(
            entry.match,
            hosts,
            tuple(it for it in names if it in available and it not in named and it not in taken),
            (*names, *(f"*.{it}" for it in names), *fields.get("keys", ())),
            tuple(it for name in fields.get("gateways", ()) for it in (name, f"env.{name}")),
            fields.get("public", ()),
            tuple(_denials(layer, hosts, fields.get("deny", ()))),
            _sign_in(site, layer, dict(fields["sign_in"])) if "sign_in" in fields else None,
            fields.get("vault", ""),
        )

    def any_account(layer: Layer, entry: Entry) -> HostRule:
        return parse_rule(entry.match, "allow", layer.source)

    providers = tuple(it for _, it in compile_entries(layers, "accounts.providers", build))
    passed = named.union(filter(name_matcher(named).fullmatch, available))
    passed = passed.difference(taken, *(it.variables for it in providers))
    return AgentAccounts(
        providers,
        tuple(sorted(it for it in passed if re.fullmatch(_CREDENTIAL_NAME, it))),
        tuple(it for _, it in compile_entries(layers, "accounts.allow_any", any_account)),
    )
