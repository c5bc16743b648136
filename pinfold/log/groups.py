"""Gathers records by host, path or command, and finds the line that would allow each group."""

import os
import re
import shlex

from pinfold.escape import printable
from pinfold.log.record import HOST_KINDS, Record
from pinfold.log.redaction import CUT, MASK

WEB_PORTS = (None, 80, 443)
OVERFLOW = "(more than the log holds)"
MOST_PROGRAMS = 4
VERBS = {"net": "connect", "dns": "look up", "http": "request", "exec": "run"}


def endpoint(host: str, port: int | None) -> str:
    if port is None:
        return host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def command_line(record: Record) -> str:
    return shlex.join([os.path.basename(record.target), *record.arguments[1:]])


def subject(record: Record) -> str:
    """What was attempted, spelt as a rule would spell it."""
    if record.target == OVERFLOW:
        return OVERFLOW
    if record.kind == "exec":
        return command_line(record)
    if record.kind == "http":
        return f"{subject(record._replace(kind='net'))} {record.operation}"
    if record.kind in HOST_KINDS and record.port not in WEB_PORTS:
        return endpoint(record.target, record.port)
    return record.target


def verb(record: Record) -> str:
    return VERBS.get(record.kind, record.kind)


def program_name(record: Record) -> str:
    return os.path.basename(record.process[0].program) if record.process else ""


def literal_rule(record: Record) -> str | None:
    """The rule that names this attempt, or None if there is none.

    The sandbox chose the target. So there is no rule for one that would be read as a pattern or a variable,
    that a terminal cannot show, or that the log holds only in part.
    """
    text = subject(record)
    if text == OVERFLOW or not text.isprintable() or MASK in text or CUT in text:
        return None
    if record.kind == "http":
        return None if re.search(r"(?i)\*|%2a", text) else text
    if record.kind in HOST_KINDS:
        is_host = re.fullmatch(r"[a-z0-9_][a-z0-9_.-]*|[0-9a-f.]*:[0-9a-f:.]+", record.target)
        return text if is_host else None
    # A backslash is also the one character that fish treats specially inside single quotes.
    if re.search(r"[*?\[\\$]", text) or text.startswith("-"):
        return None
    return text if record.kind == "exec" or text.startswith("/") else None


def allow_line(record: Record) -> str | None:
    """The command that lifts this denial, safe to paste into a shell."""
    rule = literal_rule(record)
    if rule is None or record.decision != "deny" or record.final or record.kind == "http":
        return None
    option = "" if record.kind in HOST_KINDS else f"--{record.kind} "
    return f"pinfold allow {option}{shlex.quote(rule)}"


class Group:
    def __init__(self, record: Record) -> None:
        self.latest = record
        self.count = 0
        self.programs: list[str] = []

    def add(self, record: Record) -> None:
        self.count += record.repeats
        if record.time >= self.latest.time:
            self.latest = record
        name = program_name(record)
        if name and name not in self.programs and len(self.programs) < MOST_PROGRAMS:
            self.programs.append(name)

    def named_programs(self) -> str:
        return printable(", ".join(self.programs))


class Groups:
    """Holds at most `limit` groups of each kind and decision. Further records are only counted."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._shelves: dict[tuple[str, str], dict[str, Group]] = {}
        self.ungrouped = 0

    def add(self, record: Record) -> None:
        # A lookup and the connection that follows it are one block to a person.
        kind = "net" if record.kind == "dns" else record.kind
        shelf = self._shelves.setdefault((kind, record.decision), {})
        key = subject(record)
        if key not in shelf:
            if len(shelf) >= self._limit:
                self.ungrouped += record.repeats
                return
            shelf[key] = Group(record)
        shelf[key].add(record)

    def all(self) -> list[Group]:
        return [group for shelf in self._shelves.values() for group in shelf.values()]
