"""The log as an aligned table, for a person at a terminal."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from pinfold.colour import Painter, Style
from pinfold.escape import printable
from pinfold.log.groups import Group, Groups, verb
from pinfold.log.hints import allow_line
from pinfold.log.redaction import clip
from pinfold.reports.listing import explanation, left_out, local_time, short_subject

WIDEST_TARGET = 44


class TableRow(NamedTuple):
    """The cells of one group's line."""

    kind: str
    target: str
    times: str
    last: str
    programs: str


HEADING = TableRow("WHAT", "TARGET", "TIMES", "LAST", "BY")


def gravity(group: Group) -> int:
    """0 for a block by a rule that names the thing, 1 for another block, and 2 for what was allowed."""
    return 0 if group.latest.is_grave else 1 if group.latest.decision == "deny" else 2


def row_of(group: Group, workspace: str, home: str) -> TableRow:
    day, clock = local_time(group.latest.time).split()
    return TableRow(
        verb(group.latest),
        printable(short_subject(group, workspace, home)),
        f"{group.count:,}",
        clock if day == time.strftime("%Y-%m-%d") else day,
        clip(group.named_programs(), 24),
    )


def table(groups: Groups, workspace: str, home: str, paint: Painter, width: int) -> Iterator[str]:
    """The table's lines, one group of records after another.

    The gravest first, and then the latest. Nothing is cut from a target or an allow line.
    """
    found = sorted(groups.all(), key=lambda group: (-gravity(group), group.recency), reverse=True)
    rows = [row_of(group, workspace, home) for group in found]
    sizes = [max(map(len, column)) for column in zip(HEADING, *rows, strict=True)]
    sizes[1] = max(len(it.target) for it in (HEADING, *rows) if len(it.target) <= WIDEST_TARGET)
    indent = " " * (sizes[0] + 4)

    def cells(row: TableRow) -> tuple[str, str]:
        rest = f"{row.times:>{sizes[2]}}  {row.last:<{sizes[3]}}  {row.programs:<{sizes[4]}}"
        overflow = f"\n{indent}{'':<{sizes[1]}}" * (len(row.target) > sizes[1])
        return f"{row.kind:<{sizes[0]}}  {row.target:<{sizes[1]}}", f"{overflow}  {rest}"

    room = width - sum(sizes) - 2 * len(sizes) - 2
    if found:
        yield paint("  " + "".join(cells(HEADING)).rstrip(), "bold")
    styles: tuple[Style, ...] = ("red", "yellow", "green")
    for group, row in zip(found, rows, strict=True):
        record, (what, rest) = group.latest, cells(row)
        line = paint(f"{'!x+'[gravity(group)]} {what}", styles[gravity(group)]) + rest
        remedy = "" if group.folder else allow_line(record) or ""
        is_obvious = remedy and record.cause == "unlisted" and not record.answer
        why = "" if is_obvious else explanation(record).replace(f"({workspace}/", "(")
        notes = list(filter(None, [paint(why, "dim"), paint(remedy, "cyan")]))
        if notes and len(why or remedy) <= room:
            line += f"  {notes.pop(0)}"
        yield from (line.rstrip(), *(indent + note for note in notes))
    if found:
        meanings = ("! blocked by a rule that names it", "x blocked", "+ allowed")
        yield paint("   ".join(meanings[it] for it in dict.fromkeys(map(gravity, found))), "dim")
    yield from left_out(groups)
