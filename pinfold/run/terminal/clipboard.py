"""Keeps the clipboard out of what the user's terminal sends to the command.

A program can ask a terminal for it by an escape sequence. There are many ways to spell that question, and a
pipe can carry it past the relay. But the terminal spells the answer, and that always comes through here.
"""

import re

# The starts of the answers to OSC 52, and to kitty's clipboard, file transfer and remote control protocols,
# with 7-bit and 8-bit controls. The look-behind spares a closing quotation mark, whose last byte is 0x9d.
_START = re.compile(rb"(?:\x1b\]|(?<!\x80)\x9d)(?:52|5522|5113);|(?:\x1bP|\x90)@kitty-cmd")
_LONGEST_START = 12
# A string's terminators, and Ctrl-C, for a person who has typed such a start by chance.
_END = re.compile(rb"[\x07\x1b\x03]|\xc2?\x9c")


class ClipboardFilter:
    """Empties the terminal's answers about the clipboard, on their way to the command.

    A program that waits for one goes on, and no key is ever delayed.
    """

    def __init__(self) -> None:
        self._recent = b""
        self._is_dropping = False

    def passed(self, keys: bytes) -> bytes:
        kept = b""
        while keys:
            if self._is_dropping:
                if not (end := _END.search(keys)):
                    break
                self._is_dropping, keys = False, keys[end.start() :]
            seen = self._recent + keys
            # One that lies wholly in `_recent` was spared, by a byte that has since left it.
            starts = (it for it in _START.finditer(seen) if it.end() > len(self._recent))
            if not (start := next(starts, None)):
                self._recent = seen[-_LONGEST_START:]
                return kept + keys
            kept += seen[len(self._recent) : start.end()] + b"c;" * start[0].endswith(b"52;")
            self._recent, self._is_dropping, keys = b"", True, seen[start.end() :]
        return kept
