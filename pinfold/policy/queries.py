"""Puts a question from a person to the same policy functions that a run uses."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence

from egress.rules import hosts, pushes
from egress.rules.names import join_host_port, normalise, parse_port, split_authority, split_host_port
from egress.rules.requests import NO_RULES
from fsguard.programs import HostProgramReader
from fsguard.rules import globs, launches
from fsguard.rules.paths import Access
from fsguard.rules.projects import Folders
from fsguard.rules.verdict import Verdict, strictest
from pinfold.errors import PinfoldError
from pinfold.policy.settings import Settings


def of_host(verdict: hosts.Verdict) -> Verdict:
    """The proxy's verdict, in the type that `check` and the API give for every kind of target."""
    return Verdict(**verdict._asdict())


def verdict_on(
    settings: Settings, kind: str, words: Sequence[str], cwd: str, default_branches: Sequence[str] = ()
) -> tuple[str, Verdict]:
    """The target as it was understood, and the verdict. A command or request may be several words."""
    if kind == "host":
        target, verdict = on_host(settings, words[0])
    elif kind == "http":
        target, verdict = on_request(settings, " ".join(words))
    elif kind == "push":
        target, verdict = on_push(settings, words[0], default_branches)
    elif kind == "exec":
        target, verdict = on_command(settings, words, cwd)
    else:
        target, verdict = on_path(settings, "read" if kind == "read" else "write", words[0], cwd)
    if verdict.action == "ask" and settings.approval.policy == "never":
        verdict = verdict._replace(action="deny", reason='approval.policy is "never"')
    return target, verdict


def on_host(settings: Settings, text: str) -> tuple[str, Verdict]:
    if "://" in text:
        authority = text.partition("://")[2].partition("/")[0].rpartition("@")[2]
        raise PinfoldError(f"name a host, not a URL: write `{authority}`")
    try:
        name, written_port = split_authority(text)
        host, port = normalise(name), 443 if written_port is None else parse_port(written_port)
    except ValueError as error:
        raise PinfoldError(f"`{text}` is not a host: {error}") from None
    verdict = settings.hosts.decide(host, port)
    if (
        settings.asks_unlisted
        and settings.hosts.replace(asks_but=settings.routine).decide(host, port) != verdict
    ):
        verdict = verdict._replace(reason="it is a question if a person is there")
    return join_host_port(host, port), of_host(verdict)


def parse_request(text: str) -> tuple[str, str, int, str]:
    """The method, host, port and path."""
    found = re.fullmatch(r"(?:(\S+) +)?(?:(https?)://)?([^/?#\s]+)(\S*)", text)
    try:
        if not found or (text.isalpha() and text.isupper()):
            raise ValueError("write a method and a URL, as in `POST https://api.github.com/gists`")
        host, port = split_host_port(found[3].rpartition("@")[2], 80 if found[2] == "http" else 443)
    except ValueError as error:
        raise PinfoldError(f"`{text}` is not a request: {error}") from None
    return found[1] or "GET", host, port, "/" + found[4].partition("#")[0].removeprefix("/")


def on_request(settings: Settings, text: str) -> tuple[str, Verdict]:
    method, host, port, path = parse_request(text)
    by_host = of_host(settings.hosts.decide(host, port))
    by_rules = settings.proxy.requests.decide(host, port, method, path)
    verdict = by_host if by_rules == NO_RULES else strictest(of_host(by_rules), by_host)
    return f"{method} {join_host_port(host, port)}{path.partition('?')[0]}", verdict


def on_push(settings: Settings, text: str, default_branches: Sequence[str]) -> tuple[str, Verdict]:
    update = pushes.RefUpdate(pushes.full_name(text.removeprefix(":")), deletes=text.startswith(":"))
    if not pushes.is_ref(update.ref):
        raise PinfoldError(f"`{text}` names no ref: write `agent/fix`, `refs/tags/v1`, or `:old` to delete")
    verdict = pushes.decide(settings.pushes, update, default_branches)
    return ":" * update.deletes + update.name, of_host(verdict)


def on_path(settings: Settings, access: Access, text: str, cwd: str) -> tuple[str, Verdict]:
    path = os.path.realpath(os.path.join(cwd, os.path.expanduser(text)))
    files = settings.guard.files
    if access == "write" and sys.platform == "linux" and globs.within(os.fsencode(path), files.workspace):
        from pinfold.policy.links import LinkSearch

        files = LinkSearch(settings).files
    verdict = files.decide(access, os.fsencode(path))
    if verdict.vetting and verdict.vetting.format == "any":
        return path, verdict._replace(action="allow")
    if verdict.is_project_setting and (folder := Folders().exempting(files, os.fsencode(path))):
        return path, files.decide(access, folder)
    if verdict.vetting and verdict.vetting.covers:
        return path, verdict._replace(
            reason=f"a change is held, unless it is your own content: {verdict.reason}"
        )
    if verdict.vetting:
        return path, verdict._replace(
            reason=f"only changes that pass the {verdict.vetting.format} check land"
        )
    return path, verdict


def command_words(words: Sequence[str], cwd: str) -> list[str]:
    """A whole command line may come as one word, as it stands in a rule."""
    if len(words) > 1 or os.path.exists(os.path.join(cwd, words[0])):
        return list(words)
    try:
        return shlex.split(words[0]) or list(words)
    except ValueError:
        raise PinfoldError(f"`{words[0]}` has an open quote; quote words as in a shell") from None


def on_command(settings: Settings, words: Sequence[str], cwd: str) -> tuple[str, Verdict]:
    words = command_words(words, cwd)
    program, guard = words[0], settings.guard
    found = None if "/" in program else shutil.which(program, path=settings.environment.get("PATH"))
    called = os.fsencode(os.path.join(cwd, found or program))
    invocations = launches.describe(
        called,
        os.path.realpath(called),
        [os.fsencode(word) for word in words],
        HostProgramReader(),
        guard.commands.needs_digest,
    )
    accesses: tuple[Access, ...] = ("read", "run")
    # A program that is not installed has no place to judge, and goes by its name alone.
    places = [item.path for item in invocations if found or "/" in program]
    by_place = [guard.files.decide(access, path) for path in places for access in accesses]
    return shlex.join(words), strictest(launches.judge(guard.commands, invocations), *by_place)
