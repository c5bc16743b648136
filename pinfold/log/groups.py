"""Gathers records by host, path or command, and finds the line that would allow each group."""

import os
import re
import shlex
from collections.abc import Iterable

from pinfold.escape import printable
from pinfold.log.record import HOST_KINDS, Category, Record
from pinfold.log.redaction import CUT, MASK

WEB_PORTS = (None, 80, 443)
OVERFLOW = "(more than the log holds)"
MOST_PROGRAMS = 4
PATH_KINDS = ("read", "write", "socket")
# More denials than this beneath one folder are a flood, and show as that folder.
MOST_UNFOLDED = 50
# Deeper folders are not told apart, which bounds the work that a hostile path can cause.
DEEPEST_FOLD = 16
VERBS = {"syscall": "system call", "net": "connect", "dns": "look up", "http": "request", "exec": "run"}
VERBS |= {"remote": "use the repository", "request": "the request", "listen": "listen on port"}
VERBS |= {"url": "open", "editor": "use the editor"}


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


def judged(attempt: Record, cause: str, forbids: str = "", if_asked: bool = False) -> Record:
    """The attempt with its verdict's cause, and `final` if `pinfold allow` cannot lift its denial.

    `forbids` is the verdict's. With `if_asked`, a question of such a cause is final too.
    """
    is_fixed = cause in ("veto", "built-in") and (if_asked or attempt.decision == "deny")
    return attempt._replace(cause=cause, final=is_fixed or bool(forbids and forbids == subject(attempt)))


def verb(record: Record) -> str:
    return VERBS.get(record.kind, record.kind)


def program_name(record: Record) -> str:
    return os.path.basename(record.process[0].program) if record.process else ""


def literal_rule(record: Record) -> str | None:
    """The rule that names this attempt, or None if there is none.

    The sandbox chose the target. So there is no rule for one that would be read as a pattern or a variable,
    that a terminal cannot show, or that the log has only in part.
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
    if record.kind in ("push", "remote", "env", "expose"):
        return None if " " in text else text
    return text if record.kind == "exec" or text.startswith("/") else None


def spell(kind: str, rule: str) -> str:
    """As the arguments of `allow` and `request`, safe to paste into a shell."""
    return f"--{kind} " * (kind not in (*HOST_KINDS, "host")) + shlex.quote(rule)


class Group:
    """The records about one host, path or command; or, with a `folder`, about many paths beneath that.

    `recency` orders groups by their `latest` record.
    """

    def __init__(self, record: Record, serial: int = 0) -> None:
        name = program_name(record)
        self.latest = record
        self.recency = (record.time, serial)
        self.count = record.repeats
        self.programs = [name] if name else []
        self.folder = ""

    def absorb(self, other: "Group") -> None:
        self.count += other.count
        if other.recency >= self.recency:
            self.latest, self.recency = other.latest, other.recency
        self.programs = list(dict.fromkeys(self.programs + other.programs))[:MOST_PROGRAMS]

    def title(self) -> str:
        """What was attempted. It is the sandbox's text, and not yet `printable`."""
        what = f"many paths in {self.folder}" if self.folder else subject(self.latest)
        return f"{verb(self.latest)} {what}"

    def named_programs(self) -> str:
        return printable(", ".join(self.programs))


def fold(groups: Iterable[Group]) -> list[Group]:
    """Merge each flood of denied paths into one group, for the deepest folder that has the flood.

    Only denials by the same rule merge, so that a flood cannot swallow a denial of another sort.
    """
    result = []
    # By depth, then by the folder's names and the rule: the groups that lie beneath that folder.
    levels: list[dict[tuple[tuple[str, ...], str, str], list[Group]]] = [{} for _ in range(DEEPEST_FOLD + 1)]
    for group in groups:
        record = group.latest
        if record.decision == "deny" and record.kind in PATH_KINDS and record.target.startswith("/"):
            folder = group.folder or os.path.dirname(record.target)
            names = tuple(filter(None, folder.split("/")))[:DEEPEST_FOLD]
            levels[len(names)].setdefault((names, record.rule, record.source), []).append(group)
        else:
            result.append(group)
    for level in reversed(levels):
        for (names, rule, source), members in level.items():
            folder = "/" + "/".join(names)
            if len(members) > MOST_UNFOLDED or any(member.folder == folder for member in members):
                while len(members) > 1:
                    members[0].absorb(members.pop())
                members[0].folder = folder
            if len(names) > 1:
                levels[len(names) - 1].setdefault((names[:-1], rule, source), []).extend(members)
            else:
                result += members  # To lie somewhere beneath `/` is to have nothing in common.
    return result


class Groups:
    """Gathers records in bounded memory: at most `limit` groups of each category.

    At the limit floods are folded, and then the oldest groups give way. `ungrouped` counts their records.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._categories: dict[Category, dict[object, Group]] = {}
        self._serial = 0
        self.ungrouped = 0

    def add(self, record: Record) -> None:
        # A lookup and the connection that follows it are one block to a person.
        category = (record._replace(kind="net") if record.kind == "dns" else record).category
        groups = self._categories.setdefault(category, {})
        self._serial += 1
        key, new = subject(record), Group(record, self._serial)
        reads = self._categories.get(("read", *category[1:]), {}) if record.kind == "write" else {}
        if key in reads and reads[key].latest.operation.startswith("exec"):
            del reads[key]  # It was only foretold from the command's arguments, and wrongly.
        if key in groups:
            groups[key].absorb(new)
            return
        if len(groups) >= self._limit:
            self._shrink(groups, self._limit * 3 // 4)
        groups[key] = new

    def all(self) -> list[Group]:
        """With floods folded, the latest last."""
        for groups in self._categories.values():
            self._shrink(groups, self._limit)
        found = (group for groups in self._categories.values() for group in groups.values())
        return sorted(found, key=lambda group: group.recency)

    def _shrink(self, groups: dict[object, Group], most: int) -> None:
        folded = sorted(fold(groups.values()), key=lambda group: group.recency, reverse=True)
        self.ungrouped += sum(group.count for group in folded[most:])
        groups.clear()
        groups.update({group if group.folder else subject(group.latest): group for group in folded[:most]})
