"""Takes a person through the items on a terminal.

A long diff is shown a screen at a time, and can be applied only from its last. So no line scrolls by unseen.
"""

import os
import shutil
import sys
import termios
import unicodedata
from collections.abc import Iterator, Sequence

from pinfold import textdiff
from pinfold.colour import Painter, Style
from pinfold.errors import PinfoldError
from pinfold.escape import printable
from pinfold.review import wording
from pinfold.review.items import Item, ItemKind

LABELS = {
    "here": "allow [h]ere only",
    "team": "allow for the [t]eam",
    "no": "[n]o",
    "KEEP": "[K]eep all the rest",
    "NO": "[N]o to all the rest",
}
COLOURS: dict[ItemKind, Style] = {"held": "red", "later": "yellow", "block": "cyan"}
# These change nothing, so one answer may cover all of a kind.
FOR_ALL = ("keep", "no")


def rows(line: str, width: int) -> Iterator[str]:
    """A line that the terminal wrapped by itself could pass for two, so each further row is marked."""
    row, used = "", 0
    for character in line.expandtabs(4):
        size = 2 if character > "\x7f" and unicodedata.east_asian_width(character) in "WF" else 1
        if used + size > width:
            yield row
            row, used = "\u21aa ", 2
        row, used = row + character, used + size
    yield row


class Dialog:
    """Shows one item at a time, and carries out the answer."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._items, self._paint = items, Painter(sys.stdout)
        self._standing: dict[ItemKind, str] = {}

    def run(self) -> int:
        """Gives the number of items that are still open."""
        settled = 0
        for number, item in enumerate(self._items, 1):
            choice = self._standing.get(item.kind) or self._decide(item, number)
            if choice == "quit":
                break
            try:
                said = "" if choice == "skip" else item.choices[choice]()
                settled += bool(said)
            except (PinfoldError, OSError) as error:
                print(self._paint(printable(f"Not done: {error}"), "red"))
            else:
                print(printable(f"{item.subject}: {said}") if said else "Left for later.")
        return len(self._items) - settled

    def _screen(self, item: Item, number: int, width: int) -> list[str]:
        heading = f"{number}/{len(self._items)} {wording.HEADINGS[item.kind]}: {item.subject}"
        styled: list[tuple[str, Style]] = [(printable(heading), COLOURS[item.kind])]
        styled += [(printable(f"  {note}"), "dim") for note in (item.reason, *item.notes) if note]
        styled += [(line, textdiff.style_of(line)) for line in wording.body(item)]
        return ["", *(self._paint(row, style) for line, style in styled for row in rows(line, width))]

    def _decide(self, item: Item, number: int) -> str:
        width, height = shutil.get_terminal_size()
        screen, room = self._screen(item, number, max(width, 20)), max(height - 2, 5)
        has_more_of_its_kind = any(it.kind == item.kind for it in self._items[number:])
        while True:
            print(*screen[:room], sep="\n")
            screen = screen[room:]
            offered = [it for it in item.choices if not (screen and it == "apply")]
            offered += [it.upper() for it in offered if it in FOR_ALL and has_more_of_its_kind]
            if not (choice := self._ask([*offered, "skip", "quit"], len(screen))):
                continue
            if choice.isupper():
                self._standing[item.kind] = choice.lower()
            return choice.lower()

    def _ask(self, offered: Sequence[str], unseen: int) -> str:
        """Empty for the next screen."""
        labels = [f"Enter: {unseen:,} more lines"] * bool(unseen)
        labels += [LABELS.get(it, f"[{it[0]}]{it[1:]}") for it in offered]
        while True:
            # Keys typed ahead are no answer to what had yet to be shown.
            termios.tcflush(0, termios.TCIFLUSH)
            print(self._paint(", ".join(labels) + "?", "bold"), end=" ", flush=True)
            if not (typed := os.read(0, 1024)):
                print()
                return "quit"
            word = typed.decode(errors="replace").strip()
            if unseen and not word:
                return ""
            if choice := next((it for it in offered if word in (it, it[0])), None):
                return choice
