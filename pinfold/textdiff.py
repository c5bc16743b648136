"""Unified diffs that are safe to show on a terminal."""

import collections
import difflib
import re
from collections.abc import Iterator

from pinfold.colour import Style
from pinfold.escape import printable

_MOST_STEPS = 10_000_000
_STYLES: dict[str, Style] = {"+": "green", "-": "red", "@": "cyan"}


class _Matcher(difflib.SequenceMatcher[str]):
    """A line matcher with a budget. Once that is spent the diff is longer, but still true."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, old, new)
        counts = collections.Counter(new)
        # difflib does not search for a line that makes up over a hundredth of a long file.
        self._costs = [1 + counts[it] * (counts[it] <= len(new) // 100 + 1) for it in old]
        self._left = _MOST_STEPS

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        self._left -= sum(self._costs[alo:ahi])
        return (
            super().find_longest_match(alo, ahi, blo, bhi) if self._left > 0 else difflib.Match(alo, blo, 0)
        )


def _lines(text: str) -> list[str]:
    # `splitlines` would also split at a form feed or a lone carriage return.
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _span(start: int, end: int) -> str:
    return f"{start + 1}" if end - start == 1 else f"{start + (end > start)},{end - start}"


def _marked(mark: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield mark + "\t".join(map(printable, line.removesuffix("\n").split("\t")))
        if not line.endswith("\n"):
            yield "\\ No newline at end of file"


def hunks(old: str, new: str) -> Iterator[str]:
    before, after = _lines(old), _lines(new)
    for group in _Matcher(before, after).get_grouped_opcodes() if old != new else ():
        yield f"@@ -{_span(group[0][1], group[-1][2])} +{_span(group[0][3], group[-1][4])} @@"
        for tag, start, end, new_start, new_end in group:
            yield from _marked(" " if tag == "equal" else "-", before[start:end])
            yield from _marked("+", [] if tag == "equal" else after[new_start:new_end])


def unified(old: str, new: str, old_name: str, new_name: str) -> Iterator[str]:
    if old != new:
        yield from (f"--- {printable(old_name)}", f"+++ {printable(new_name)}", *hunks(old, new))


def style_of(line: str) -> Style:
    """The colour of one of a diff's lines."""
    return _STYLES.get(line[:1], "plain")
