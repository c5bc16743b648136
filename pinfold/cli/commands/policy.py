"""`pinfold policy`: the effective policy, with the origin of each rule."""

import argparse
import itertools
import json
import os
import shlex
import sys
from collections.abc import Collection, Iterator
from typing import Any

from egress.transport.upstream import parse_proxy
from fsguard.rules.paths import PathRule
from fsguard.wall import WallError
from pinfold.cli.output import complain
from pinfold.errors import PinfoldError
from pinfold.escape import printable
from pinfold.loading import preview
from pinfold.policy import options
from pinfold.policy.layers import BASELINE
from pinfold.policy.settings import ProxySettings, Settings
from pinfold.reports.overview import five_lines
from pinfold.run import walls
from pinfold.run.limits import plan

VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_policy_arguments(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--all", action="store_true", help="on a terminal too, list the built-in rules")
    form.add_argument("--json", action="store_true", help="print one JSON object")
    form.add_argument("--seatbelt", action="store_true", help="print the macOS profile, on any platform")


def row(key: str, match: str, source: str, reason: str = "", **details: object) -> dict[str, Any]:
    return {"key": key, "match": match, "source": source, "reason": reason, **details}


def path_row(rule: PathRule, final: bool) -> dict[str, Any]:
    vetting = {"vet": rule.vetting.format, "keys": rule.vetting.keys} if rule.vetting else {}
    pattern = os.fsdecode(rule.pattern)
    return row(f"filesystem.{rule.kind}", pattern, rule.source, rule.reason, final=final, **vetting)


def request_rows(settings: ProxySettings) -> Iterator[tuple[str, str, str, str]]:
    """The key, the match, the source and the reason of each rule and secret."""
    for table in settings.requests.tables:
        for rule in table.rules:
            yield f"http.{rule.action}", f"{table.host.text} {rule.text}", rule.source, rule.reason
        if table.complete and not table.rules:
            yield "http.deny", f"{table.host.text} (all that is not listed)", table.host.source, ""
    for secret in settings.secrets:
        origin = shlex.join(secret.command) or secret.file or f"${secret.variable}"
        hosts = ", ".join(it.text if it.action == "allow" else f"not {it.host}" for it in secret.hosts)
        yield "secrets", secret.variable, secret.source, f"from {origin}, for {hosts}"


def rules(settings: Settings) -> Iterator[dict[str, Any]]:
    """A `final` denial is one that no repository's file can reopen."""
    hosts, guard = settings.hosts, settings.guard
    for section, policy in (("network", hosts), ("commands", guard.commands)):
        for rule in policy.rules:
            final = rule.action == "deny" and any(rule in veto for veto in policy.vetoes)
            yield row(f"{section}.{rule.action}", rule.text, rule.source, rule.reason, final=final)
    yield from itertools.starmap(row, request_rows(settings.proxy))
    for exempt in settings.after_secret_read.exempt.rules:
        yield row("network.after_secret_read_allow", exempt.text, exempt.source, exempt.reason)
    for push in settings.pushes.rules if settings.pushes else ():
        yield row("git.push", push.text, push.source, push.reason)
    for socket in guard.sockets:
        yield row("network.sockets", os.fsdecode(socket.path), socket.source)
    vetoed = [rule for veto in guard.files.vetoes for rule in veto if rule.kind.startswith("deny")]
    for path_rule in dict.fromkeys([*guard.files.rules, *vetoed]):
        yield path_row(path_rule, path_rule in vetoed)


def summary(settings: Settings) -> dict[str, Any]:
    """The policy's settings as plain data. Variables go by name alone, since their values can be secrets."""
    return {
        "workspace": settings.workspace,
        "mode": settings.guard.files.mode,
        "presets": list(settings.presets),
        "cache": settings.cache,
        "private_home": settings.home.folder if settings.home.is_private else None,
        "home.copies": [copy.source for copy in settings.home.copies if copy.source],
        "masked_in_place": [copy.source for copy in settings.home.masked_in_place],
        "dotenv_masked_in": settings.home.dotenv_root or None,
        "private_folders": [os.fsdecode(folder) for folder in settings.guard.files.private],
        "network.expose": list(settings.expose),
        "network.private": sorted(settings.hosts.private),
        "network.public_ranges": list(settings.hosts.public_ranges),
        "network.hosts": settings.hosts.fixed,
        "network.upstream": settings.proxy.upstream and str(parse_proxy(settings.proxy.upstream)),
        "network.after_secret_read": settings.after_secret_read.action,
        "approval.policy": settings.approval.policy,
        "approval.timeout": settings.approval.timeout,
        "audit.reads": settings.guard.audit_reads,
        "audit.otlp": list(settings.collectors),
        "snapshot.enabled": settings.snapshot,
        "managed.forbid": sorted(settings.forbidden),
        "managed.hosts": settings.hosts.ceiling and [rule.text for rule in settings.hosts.ceiling],
        "managed.push": settings.pushes
        and settings.pushes.ceiling
        and [it.text for it in settings.pushes.ceiling],
        "git.remotes": list(settings.remotes),
        "macos.allow": sorted(settings.macos_allow),
        "macos.preferences": sorted(settings.macos_preferences),
        "env": sorted(settings.environment),
        "env.masked": sorted(settings.home.variables),
    }


def wall(settings: Settings) -> dict[str, Any]:
    """The one that a run started from here would get. Without a name there is none, for the reason given."""
    try:
        return walls.describe(settings)._asdict()
    except WallError as error:
        return {"name": None, "why": str(error), "notes": ()}


def enforcement_lines(settings: Settings) -> Iterator[str]:
    name, why, notes = wall(settings).values()
    yield f"wall = {name or 'none, so a run would not start'}{why and f': {why}'}"
    yield from (f"  {note}" for note in notes)
    for key, it in plan.describe(settings.limits, os.environ).items():
        yield f"{key} = {it['limit']} ({it['source']}), enforced by {it['held_by']}: {it['covers']}"


def lines(settings: Settings, without: Collection[str] = ()) -> Iterator[str]:
    """`without` are sources whose rules are left out."""
    yield from enforcement_lines(settings)
    for name, value in summary(settings).items():
        if value not in ([], {}, None):
            yield f"{name} = {json.dumps(value, ensure_ascii=False)}"
    shown = (rule for rule in rules(settings) if rule["source"] not in without)
    by_key = sorted(shown, key=lambda rule: rule["key"])
    for key, group in itertools.groupby(by_key, key=lambda rule: rule["key"]):
        yield from ("", key)
        for rule in group:
            remarks = [rule["source"], "final" if rule.get("final") else "", rule.get("vet") and "vetted"]
            reason = f": {rule['reason']}" if rule["reason"] else ""
            yield f"  {rule['match']:<55} {', '.join(filter(None, remarks))}{reason}"


def seatbelt_profile(settings: Settings) -> str:
    from pinfold.run import seatbelt

    try:
        return seatbelt.profile_text(settings)
    except WallError as error:
        raise PinfoldError(str(error)) from None


def main(arguments: argparse.Namespace) -> int:
    settings = preview(options.from_arguments(arguments), os.environ, os.getcwd())
    for note in settings.notes:
        complain(note)
    if arguments.seatbelt:
        print(seatbelt_profile(settings), end="")
    elif arguments.json:
        machine = {"wall": wall(settings), **plan.describe(settings.limits, os.environ)}
        print(
            json.dumps(
                {"v": VERSION, **summary(settings), **machine, "rules": list(rules(settings))}, indent=1
            )
        )
    else:
        without = (BASELINE, "built-in") if sys.stdout.isatty() and not arguments.all else ()
        print(*five_lines(settings), "", *map(printable, lines(settings, without)), sep="\n")
        if count := sum(rule["source"] in without for rule in rules(settings)):
            print(f"\n`pinfold policy --all` adds {count:,} built-in rules.")
    return 0
