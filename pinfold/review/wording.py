"""Items as lines that are safe to print, and as the data of `--json` and the page."""

import os
import stat
from collections.abc import Iterator
from typing import Any

from pinfold import textdiff
from pinfold.escape import printable
from pinfold.held.store import LARGEST, Content
from pinfold.review.items import Difference, Item, ItemKind

HEADINGS: dict[ItemKind, str] = {"held": "held", "later": "runs later", "block": "blocked"}


def _form(content: Content | None) -> str:
    if content is None:
        return "nothing"
    if content.is_link:
        return f"a link to {os.fsdecode(content.data)}"
    if stat.S_ISREG(content.mode):
        return f"a file of mode {stat.S_IMODE(content.mode):03o}"
    return "a folder" if stat.S_ISDIR(content.mode) else "a special or unreadable file"


def diff_lines(difference: Difference) -> Iterator[str]:
    """Every byte that differs. One NUL must not hide a script, so a binary file is spelt out too."""
    _, old, new = difference
    if not (old and new):
        yield printable(f"removed: {_form(old)}" if old else f"new: {_form(new)}")
    elif _form(old) != _form(new):
        yield printable(f"was {_form(old)}, is {_form(new)}")
    sides = [it.data if it and stat.S_ISREG(it.mode) else b"" for it in (old, new)]
    if any(len(data) > LARGEST for data in sides):
        yield f"over {LARGEST >> 20} MiB, so its lines are not shown"
    else:
        yield from textdiff.hunks(*(data.decode(errors="surrogateescape") for data in sides))


def body(item: Item) -> list[str]:
    lines = []
    for difference in item.differences:
        lines += [printable(f"in {difference.path}:")] * (difference.path != item.subject)
        lines += diff_lines(difference)
    return lines


def fields(item: Item) -> dict[str, Any]:
    return {
        "id": item.id,
        "kind": item.kind,
        "subject": printable(item.subject),
        "reason": printable(item.reason),
        "notes": list(map(printable, item.notes)),
        "diff": body(item),
        "choices": list(item.choices),
    }
