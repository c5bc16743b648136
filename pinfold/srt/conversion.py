"""Writes srt's settings as one sandbox.toml that gives the same verdicts.

In one file a specific grant would beat a wider denial, so grants that srt's denials overrule are left out.
"""

import os
from collections.abc import Iterator
from typing import Any

import tomlkit

from egress.rules.hosts import RuleIndex, parse_rule
from egress.rules.names import join_host_port
from egress.rules.requests import RequestMatch, parse_request_rule
from fsguard.rules import globs
from fsguard.rules.paths import Access
from pinfold.policy.load import settings_as_written
from pinfold.policy.options import Options, SrtFile
from pinfold.policy.patterns import PatternResolver, quote
from pinfold.policy.settings import Settings
from pinfold.policy.site import Site, Sources
from pinfold.srt import claude
from pinfold.srt.layers import with_srt
from pinfold.srt.reading import read_settings
from pinfold.srt.requests import Table
from pinfold.srt.translation import PROTECTED, PolicyDocument, Translation, translate

REMARKS = {
    "network.allow": "`:*` is every port, as in srt. A bare host would mean ports 80 and 443",
    "network.private": "these may resolve to private addresses, as in srt",
    "env.pass": "srt passes every variable. Naming only those that you need is safer",
}


def match_of(entry: str | dict[str, str]) -> str:
    return entry if isinstance(entry, str) else entry["match"]


def surviving_hosts(hosts: list[str], denials: list[Any]) -> tuple[list[str], list[Any]]:
    """The hosts that no denial covers, and the denials with those that now need an exact host."""
    kept, denied = [], list(denials)
    rules = [(entry, parse_rule(match_of(entry), "deny", "")) for entry in denials]
    for host in hosts:
        grant = parse_rule(host, "allow", "")
        closed = [
            (port, entry, rule)
            for entry, rule in rules
            for port in grant.ports or rule.ports or (0,)
            if RuleIndex([rule]).find(grant.host, port)
        ]
        if not any(grant.ports or not port for port, _, _ in closed):
            kept.append(host)
            exact = ((port, entry) for port, entry, rule in closed if rule.host != grant.host)
            denied += ({**entry, "match": join_host_port(grant.host, port)} for port, entry in exact)
    return kept, denied


def matches(table: Table, action: Any) -> Iterator[RequestMatch]:
    host = parse_rule(table["host"], "allow", "").host
    return (RequestMatch(host, parse_request_rule(match_of(it), action, "")) for it in table.get(action, ()))


def surviving_requests(tables: list[Table], overruling: list[Table]) -> Iterator[Table]:
    denials = [match for table in overruling for match in matches(table, "deny")]
    for table in tables:
        kept = [it for it in matches(table, "allow") if not any(denial.covers(it) for denial in denials)]
        yield {**table, "allow": [match.rule.text for match in kept]}


def merged_network(translation: Translation) -> tuple[PolicyDocument, list[Table]]:
    """The `[network]` section and the `[[http]]` tables, without the grants that a denial overrules."""
    grants, denials, write_denials, _ = translation
    tables = [
        *surviving_requests(grants["http"], [*denials["http"], *write_denials["http"]]),
        *surviving_requests(write_denials["http"], denials["http"]),
    ]
    network = dict(grants["network"])
    kept, denied = surviving_hosts(
        [*network["allow"], *(it["host"] for it in tables)], denials["network"]["deny"]
    )
    network.update(
        allow=[host for host in network["allow"] if host in kept], deny=[*denied, *network["deny"]]
    )
    return network, [*(table for table in tables if table["host"] in kept), *denials["http"]]


def merged_files(translation: Translation, settings: Settings, site: Site) -> PolicyDocument:
    """The `[filesystem]` section, with only those grants that take effect in `settings`."""

    def permits(access: Access, text: str) -> bool:
        pattern = PatternResolver(site.variables).resolve(text, site.cwd).target
        # A name that the pattern's own text spells is matched by it, and by each denial that is wider.
        path = globs.base(pattern)[0] if globs.base(pattern)[1] else pattern
        return settings.guard.files.decide(access, path).action == "allow"

    granted, denied = translation.grants.get("filesystem", {}), translation.denials.get("filesystem", {})
    writes = granted.get("write", [])
    # A grant that may not write can still be what makes a path readable.
    reads = [*granted.get("read", []), *(text for text in writes if not permits("write", text))]
    files = {
        "read": [text for text in reads if permits("read", text)],
        "write": [text for text in writes if permits("write", text)],
        "deny_read": [*granted.get("deny_read", []), *denied.get("deny_read", [])],
        "deny_write": list(denied.get("deny_write", [])),
    }
    workspace = quote(os.path.relpath(site.workspace, site.cwd))
    if not permits("write", workspace):
        key = "deny_write" if permits("read", workspace) else "deny_read"
        files[key].append({"match": workspace, "reason": "srt's settings did not open the workspace"})
    files["deny_write"] = [
        entry for entry in files["deny_write"] if not is_in_baseline(entry, settings, site)
    ]
    return {key: [from_workspace(entry, site) for entry in entries] for key, entries in files.items()}


def is_in_baseline(entry: Any, settings: Settings, site: Site) -> bool:
    if isinstance(entry, str) or entry["reason"] != PROTECTED:
        return False
    pattern = PatternResolver(site.variables).expand(entry["match"], site.cwd)
    files = settings.guard.files
    return any(rule.origin == "baseline" and rule.pattern == pattern for rule in files.rules) and not any(
        rule.kind == "write" and globs.within(rule.pattern, pattern) for rule in files.rules
    )


def from_workspace(entry: Any, site: Site) -> Any:
    text = match_of(entry)
    if text.startswith(".") and site.cwd != site.workspace:
        text = "./" + os.path.normpath(os.path.join(quote(os.path.relpath(site.cwd, site.workspace)), text))
    return text if isinstance(entry, str) else {**entry, "match": text}


def item(value: Any) -> Any:
    if isinstance(value, dict):
        if "match" in value and not value.get("reason"):
            return value["match"]
        inline = tomlkit.inline_table()
        inline.update(value)
        return inline
    if not isinstance(value, list):
        return value
    array = tomlkit.array()
    array.extend(item(entry) for index, entry in enumerate(value) if entry not in value[:index])
    return array.multiline(len(array.as_string()) > 80)


def section(name: str, values: PolicyDocument) -> tomlkit.items.Table:
    table = tomlkit.table()
    for key, value in values.items():
        if value or (name, key) == ("http", "allow"):
            if remark := REMARKS.get(f"{name}.{key}"):
                table.add(tomlkit.comment(f"{remark}."))
            table.add(key, item(value))
    return table


def convert(file: SrtFile, sources: Sources, presets: list[str]) -> tuple[bytes, tuple[str, ...]]:
    """The content of a sandbox.toml for srt's or Claude Code's settings, and notes on what was left out.

    srt reads all that it does not hide, and passes every variable. Claude Code's settings do not get that.
    """
    notes: list[str] = []
    if is_claudes := claude.has_sandbox_block(file.data):
        sources = sources._replace(site=sources.site._replace(cwd=sources.site.workspace))
        file, notes = claude.as_srt(file, sources.site)
    site = sources.site
    # This user's and this machine's rules must leave no trace in a file that others will use.
    impersonal = sources._replace(
        user=sources.user._replace(values={}), managed=sources.managed._replace(values={})
    )
    loaded = with_srt(impersonal, Options(srt=file))
    settings = settings_as_written(loaded)
    translation = translate(read_settings(file.data, file.path), file.path, site)
    network, tables = merged_network(translation)
    network["sockets"] = [from_workspace(entry, site) for entry in network["sockets"]]
    if is_claudes:
        network["unlisted"] = "ask"
    document = tomlkit.document()
    origin = "Claude Code" if is_claudes else "srt"
    document.add(
        tomlkit.comment(f"Converted from {origin}'s settings. `pinfold policy` shows the whole policy.")
    )
    document.update(version=1, mode=translation.grants["mode"], presets=presets)
    files = merged_files(translation, settings, site)
    sections = {"network": network, "filesystem": files}
    sections |= {name: translation.grants.get(name, {}) for name in ("env", "approval", "macos")}
    if is_claudes:
        files["deny_write"] = [it for it in files["deny_write"] if isinstance(it, str)]
        files["write"] = [it for it in files["write"] if it != "."]
        # What Claude Code withholds from its commands, it may still need itself.
        denied = (it for it in sections["env"]["deny"] if not it.startswith(("ANTHROPIC_", "CLAUDE_")))
        sections["env"] = {"deny": list(denied)}
    elif translation.grants["mode"] == "compat":
        files["read"] = ["/", *files["read"]]
    for name, values in sections.items():
        if table := section(name, values):
            document.add(name, table)
    for name, members in (("http", tables), ("secrets", translation.grants["secrets"])):
        if members:
            document.add(name, tomlkit.items.AoT([section(name, values) for values in members]))
    return tomlkit.dumps(document).encode(errors="replace"), (*notes, *loaded.notes)
