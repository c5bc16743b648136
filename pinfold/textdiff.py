"""Unified diffs that are safe to show on a terminal."""

import difflib
import re
from collections.abc import Iterator

from pinfold.escape import printable


def _lines(text: str) -> list[str]:
    # `splitlines` would also split at a form feed or a lone carriage return.
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def unified(old: str, new: str, old_name: str, new_name: str) -> Iterator[str]:
    for line in difflib.unified_diff(_lines(old), _lines(new), printable(old_name), printable(new_name)):
        yield "\t".join(map(printable, line.removesuffix("\n").split("\t")))
        if not line.endswith("\n"):
            yield "\\ No newline at end of file"
