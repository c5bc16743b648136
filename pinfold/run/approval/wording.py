"""Puts a question into plain words. All that comes out is safe to print."""

import os
import re
import shlex
from collections.abc import Sequence

from fsguard.events import ProcessInfo
from pinfold.escape import printable
from pinfold.log.groups import command_line, endpoint, spell, subject
from pinfold.log.record import HOST_KINDS, Record
from pinfold.log.redaction import clip

PACKAGE_MANAGERS = ("npm", "pnpm", "yarn", "bun")
LIFECYCLE_SCRIPT = r"(?:^|[\s/])((?:pre|post)?install|prepare)\.\w+(?:\s|$)"
REQUESTED = "all that this rule covers"
UNSEEN = "every later change, unseen, under the rule"
WRITE_VERBS = {"unlink": "remove", "rmdir": "remove", "remove": "remove", "mkdir": "create"}


def quoted(text: str) -> str:
    """Quotes show where a name from the sandbox ends, so that it cannot pass for part of the sentence."""
    return printable(shlex.quote(text))


def words_of(process: ProcessInfo) -> list[str]:
    """The command as a person would name it: `npm install`, rather than `node /usr/bin/npm install`."""
    program = os.path.basename(process.program)
    arguments = process.arguments
    if re.fullmatch(r"node(js)?|python[\d.]*", program) and arguments:
        title = arguments[0].split()  # npm overwrites its arguments with a title.
        if title and title[0] in PACKAGE_MANAGERS:
            return title
        if len(arguments) > 1 and not arguments[1].startswith("-"):
            return [re.sub(r"-cli\.js$", "", os.path.basename(arguments[1])), *arguments[2:]]
    return [program, *arguments[1:]]


def script_name(manager: Sequence[str], below: Sequence[ProcessInfo]) -> str | None:
    if len(manager) > 2 and manager[1] in ("run", "run-script"):
        return manager[2]
    for process in below:
        if found := re.search(LIFECYCLE_SCRIPT, " ".join(process.arguments)):
            return found[1]
    return None


def actor(chain: Sequence[ProcessInfo]) -> str:
    """Who is asking, from a process chain: "npm's postinstall script" tells more than "node"."""
    if not chain:
        return "A program"
    commands = [words_of(process) for process in chain]
    first, last = quoted(clip(commands[0][0], 40)), quoted(clip(commands[-1][0], 40))
    for depth, command in enumerate(commands[1:], 1):
        if command[0] in PACKAGE_MANAGERS:
            script = script_name(command, chain[:depth])
            if script:
                return f"{command[0]}'s {quoted(clip(script, 40))} script"
            return f"{first}, started by {command[0]},"
    return first if first == last else f"{first}, started by {last},"


def wish(record: Record, home: str) -> str:
    """What the attempt would do, as the words that follow "wants to"."""
    if record.kind == "http":
        return f"send {quoted(clip(record.operation, 300))} to {quoted(endpoint(record.target, record.port))}"
    if record.kind in HOST_KINDS:
        return f"connect to {quoted(endpoint(record.target, record.port))}"
    if record.kind == "exec":
        return f"run {printable(command_line(record))}"
    if record.kind == "push":
        remote, what = quoted(record.arguments[0]), quoted(clip(record.target, 300))
        if record.operation == "option":
            return f"push with the option {quoted(clip(record.arguments[1], 300))} to {remote}"
        if record.operation == "upload":
            return f"upload LFS objects to {remote}"
        what = what if record.target.startswith("refs/") else f"the branch {what}"
        return f"delete {what} from {remote}" if record.operation == "delete" else f"push {what} to {remote}"
    if record.kind == "url":
        ports = f", and let it reach port {' and '.join(record.arguments)} inside" if record.arguments else ""
        return f"open {quoted(clip(record.target, 300))} in your browser{ports}"
    if record.kind == "editor":
        return f"show diffs in {quoted(clip(record.target, 40))}"
    path = quoted(record.target)
    if home and record.target.startswith(home + "/"):
        path = "~/" + quoted(record.target.removeprefix(home + "/"))
    if record.kind == "write":
        return f"{WRITE_VERBS.get(record.operation, 'change')} {path}"
    return f"{'read' if record.kind == 'read' else 'connect to'} {path}"


def sentence(record: Record, home: str) -> str:
    if record.is_request:
        rule = f"allow {spell(record.kind, subject(record))}"
        against = f", against the rule `{record.rule}`" * (record.cause != "unlisted")
        return printable(f"The sandbox asks you to {rule}{against}")
    return f"{actor(record.process)} wants to {wish(record, home)}"


def details(record: Record) -> tuple[str, ...]:
    """A process chooses its own arguments, so each line starts with the program that the kernel names."""
    lines = [f"rule: {record.rule} ({record.source})"]
    if record.reason:
        lines.append(f"reason: {record.reason}")
    if record.kind == "exec":
        lines.append(f"program: {shlex.quote(record.target)}")
    if record.kind == "url":
        lines.append(f"all {len(record.target)} characters: {record.target}")
    for depth, process in enumerate(record.process[:8]):
        command = clip(shlex.join([process.program, *process.arguments[1:]]), 300)
        lines.append(f"{'started by' if depth else 'process'}: {command} (pid {process.pid})")
    return tuple(map(printable, lines))


def is_held_change(record: Record) -> bool:
    """Such a question is about one content, whose digest is its argument."""
    return record.kind == "write" and bool(record.arguments)


def coverage(record: Record) -> str:
    """What a yes for the whole run covers. It must agree with `broker.session_scope`."""
    if record.is_request:
        return REQUESTED
    if is_held_change(record):
        return printable(f"{UNSEEN} {record.rule}")
    if record.kind == "write":
        return printable(f"every change that the rule {record.rule} asks about")
    if record.kind == "http":
        return "this method and path, with any query or body"
    if record.kind in HOST_KINDS:
        return "this host and port"
    if record.kind == "push":
        return "the same to this repository, with any content, forced or not"
    if record.kind in ("url", "editor"):
        return "this exact URL" if record.kind == "url" else "every file that the sandbox may change"
    return "this exact command" if record.kind == "exec" else "this path only"


def choice_labels(covers: str) -> dict[str, str]:
    """A request waits for no call, so there is nothing to allow once.

    A saved yes to one held change would open that file, such as git's config, to all others for good.
    """
    return {
        **({} if covers == REQUESTED else {"once": "allow once"}),
        "session": f"allow for this run: {covers}",
        **({} if covers.startswith(UNSEEN) else {"project": "allow, and save that for this project"}),
        "deny": "no",
        "never": "never, and save that for this project",
    }


CHOICE_KEYS = {"once": "o", "session": "r", "project": "p", "deny": "n", "never": "x"}
