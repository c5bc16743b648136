"""The few lines that a run prints as it ends."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pinfold.escape import printable
from pinfold.log.groups import Group, program_name
from pinfold.log.hints import allow_line
from pinfold.log.record import Record
from pinfold.log.redaction import clip
from pinfold.log.writer import RunLog
from pinfold.phrases import counted

if TYPE_CHECKING:
    from pinfold.policy.settings import Settings

MOST_SHOWN = 5
MOST_GRAVE = 3
# Calls that ordinary tools try and then do without: a datagram socket for syslog, a browser's user namespace,
# a keyring, and git's touch of a shared pack. No rule allows them, so only the log has them.
PROBES = (
    *("socket", "socketpair", "clone", "unshare"),
    *("keyctl", "add_key", "request_key", "utime", "utimes", "utimensat"),
)


def describe(group: Group, advises: bool, config: str | None) -> list[str]:
    record = group.latest
    heading = f"  {printable(clip(group.title(), 200))}"
    if group.programs:
        heading += f", by {group.named_programs()}"
    if group.count > 1:
        heading += f", {group.count:,} times"
    if group.folder:
        heading += f", last {printable(clip(os.path.relpath(record.target, group.folder), 100))}"
    if record.reason:
        heading += f": {printable(clip(record.reason, 300))}"
    # Handing a key over is seldom the fix. `pinfold log` still says how.
    is_secret = record.kind == "read" and record.is_grave and not os.path.isabs(record.source)
    line = allow_line(record, config) if advises and not is_secret else None
    return [heading, f"      {line}"] if line and len(line) <= 400 else [heading]


def is_routine(target: str, routine: frozenset[str]) -> bool:
    """A path covers what lies beneath it, since agents give their scratch files random names."""
    return any(target == name or target.startswith(f"{name}/") for name in routine)


def is_probe(record: Record) -> bool:
    if record.kind == "write":  # Git touches an object that it borrows, and else makes its own.
        return record.operation in PROBES and "/objects/" in record.target and program_name(record) == "git"
    return record.kind == "syscall" and record.target in PROBES


def is_of_note(group: Group, routine: frozenset[str]) -> bool:
    """A limit that was reached has had a message of its own, and a held change has its own line."""
    record = group.latest
    if record.kind == "limit" or record.cause == "held" or is_probe(record):
        return False
    return not is_routine(group.folder or record.target, routine)


def most_telling(groups: Sequence[Group]) -> list[Group]:
    """Of groups given with the latest last: the latest grave ones, the very latest, and the most frequent."""
    grave = [group for group in groups if group.latest.is_grave]
    frequent = sorted(groups, key=lambda group: -group.count)
    chosen = list(dict.fromkeys([*grave[-MOST_GRAVE:], groups[-1], *frequent]))[:MOST_SHOWN]
    return sorted(chosen, key=lambda group: (not group.latest.is_grave, -group.count))


def _is_lifted(record: Record, first: "Settings", last: "Settings") -> bool:
    if first is last or not allow_line(record):
        return False
    from pinfold.reports.lifting import is_allowed

    return is_allowed(last, record) and not is_allowed(first, record)


def summarise(
    log: RunLog,
    routine: frozenset[str] = frozenset(),
    advises: bool = True,
    config: str | None = None,
    policies: "tuple[Settings, Settings] | None" = None,
) -> str:
    """Text for stderr, after `log.close()`. It is empty if nothing was blocked and the log is whole.

    `advises` adds the lines that allow things, in the policy file `config` if the run had one. It leaves
    out those for what has been allowed between the run's first and last `policies`.
    """
    groups = [group for group in log.denials.all() if is_of_note(group, routine)]
    lines = []
    if groups:
        shown = most_telling(groups)
        total = sum(group.count for group in groups) + log.denials.ungrouped
        lines.append(f"pinfold: blocked {counted(total, 'attempt')}")
        for group in shown:
            is_lifted = policies and _is_lifted(group.latest, *policies)
            described = describe(group, advises and not is_lifted, config)
            lines += [described[0] + " (allowed since)"] if is_lifted else described
        rest = total - sum(group.count for group in shown)
        more = f"and {rest:,} more. " if rest else ""
        lines.append(f"  {more}Details: pinfold log --run {log.run}")
    if log.failure:
        lines.append(
            f"pinfold: the log lacks {counted(log.lost, 'record')}: {printable(log.path)}: {log.failure}. "
            "`pinfold storage` shows what can be cleared."
        )
    if log.overflowed:
        lines.append(
            f"pinfold: the log reached its size, and only counted {counted(log.overflowed, 'record')}."
        )
    return "".join(line + "\n" for line in lines)
