"""Pure judgements of a policy: which of its grants are broad, and which no logged run has used."""

import os
from collections.abc import Iterable, Iterator, Sequence
from ipaddress import ip_network
from typing import Literal, NamedTuple

from egress.rules.hosts import HostRule
from fsguard.rules import globs
from fsguard.rules.paths import FilePolicy, PathRule
from pinfold.log.record import Record
from pinfold.policy.compile.environment import name_matcher
from pinfold.policy.layers import Layer, setting
from pinfold.policy.settings import Settings

# Anybody can get a name beneath these, and so receive what the sandbox sends.
SHARED_DOMAINS = (
    *("amazonaws.com", "appspot.com", "azurewebsites.net", "blob.core.windows.net", "cloudfront.net"),
    *("co.uk", "fly.dev", "github.io", "googleapis.com", "herokuapp.com", "netlify.app", "ngrok-free.app"),
    *("ngrok.io", "pages.dev", "run.app", "s3.amazonaws.com", "trycloudflare.com", "vercel.app"),
    "workers.dev",
)
HOST_CONTROL_SOCKETS = (b"docker.sock", b"podman.sock", b"containerd.sock", b"bus", b"system_bus_socket")
SECRET_NAMES = ("AWS_SECRET_ACCESS_KEY", "GITHUB_TOKEN", "OPENAI_API_KEY", "NPM_TOKEN", "DB_PASSWORD")
MOST_ADDRESSES = 256


class Remark(NamedTuple):
    """What `doctor` has to say of one rule, and the file that the rule came from."""

    rule: str
    source: str
    text: str


def _host_breadth(rule: HostRule) -> str:
    domain = rule.host.removeprefix("*.")
    if rule.host == "*":
        return "allows every public host"
    if domain != rule.host and ("." not in domain or domain in SHARED_DOMAINS):
        return f"anybody can get a name under {domain}"
    if "/" in rule.host and (count := ip_network(rule.host).num_addresses) > MOST_ADDRESSES:
        return f"allows {count:,} addresses"
    return "" if rule.ports else "allows every port"


def _baseline_denies(shipped: FilePolicy, access: Literal["read", "write"], path: bytes) -> bool:
    verdict = shipped.decide(access, path)
    baseline = {(rule.text, rule.source) for rule in shipped.rules if rule.origin == "baseline"}
    return verdict.action == "deny" and (verdict.rule, verdict.source) in baseline


def _path_breadth(rule: PathRule, home: bytes, shipped: FilePolicy) -> str:
    base, is_whole = globs.base(rule.pattern)
    everything = is_whole or not rule.pattern[len(base) :].strip(b"/*")
    if everything and globs.within(home, base):
        if rule.kind == "write":
            return "makes all of your home folder writable"
        return "makes all of your home folder readable" if shipped.mode != "permissive" else ""
    if _baseline_denies(shipped, "read", base):
        return "opens a path that the baseline hides"
    if rule.kind == "write" and _baseline_denies(shipped, "write", base):
        return "opens a path that the baseline protects"
    return ""


def _written_paths(settings: Settings) -> list[PathRule]:
    return [
        rule for rule in settings.guard.files.rules if rule.kind in ("read", "write") and not rule.builtin
    ]


def broad(settings: Settings, layers: Sequence[Layer], home: str) -> Iterator[Remark]:
    files = settings.guard.files
    if files.mode == "permissive":
        yield Remark('mode = "permissive"', setting(layers, "mode")[1], "all is writable but protected paths")
    for host in settings.hosts.rules:
        if host.action == "allow" and (text := _host_breadth(host)):
            yield Remark(f"allow {host.text}", host.source, text)
    shipped = FilePolicy(files.mode, files.workspace, [rule for rule in files.rules if rule.builtin])
    for path in _written_paths(settings):
        if text := _path_breadth(path, os.fsencode(home), shipped):
            yield Remark(path.text, path.source, text)
    for socket in settings.guard.sockets:
        if os.path.basename(socket.path) in HOST_CONTROL_SOCKETS:
            yield Remark(
                f"socket {socket.text}", socket.source, "its server runs programs outside the sandbox"
            )
    for layer in layers:
        for entry in layer.entries("env.pass"):
            if "*" in entry.match and any(map(name_matcher([entry.match]).fullmatch, SECRET_NAMES)):
                yield Remark(f"pass {entry.match}", layer.source, "passes variables that often hold secrets")


def unused(settings: Settings, records: Iterable[Record]) -> Iterator[Remark]:
    """Only grants that somebody wrote, and whose use a log would show."""
    used = {(record.kind, record.rule) for record in records if record.decision == "allow"}
    reached = {rule for kind, rule in used if kind in ("net", "dns")}
    presets: dict[str, bool] = {}
    for host in settings.hosts.rules:
        if host.action == "allow" and host.builtin:
            presets[host.source] = presets.get(host.source, False) or host.text in reached
        elif host.action == "allow" and host.text not in reached:
            yield Remark(f"allow {host.text}", host.source, "never reached")
    yield from (Remark(name, "", "none of its hosts was reached") for name, it in presets.items() if not it)
    reads_are_logged = settings.guard.audit_reads and any(kind == "read" for kind, _ in used)
    for path in _written_paths(settings):
        if (path.kind, path.text) not in used and (path.kind == "write" or reads_are_logged):
            yield Remark(path.text, path.source, "never written" if path.kind == "write" else "never read")
    for command in settings.guard.commands.rules:
        if command.action == "allow" and not command.builtin and ("exec", command.text) not in used:
            yield Remark(f"allow {command.text}", command.source, "never run")
    for socket in settings.guard.sockets:
        if ("socket", socket.text) not in used:
            yield Remark(f"socket {socket.text}", socket.source, "never reached")
