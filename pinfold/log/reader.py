"""Streams records out of log files, in memory that does not grow with their size."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pinfold.errors import PinfoldError
from pinfold.log.record import VERSION, Record, from_fields

CURRENT = b'{"v":%d,' % VERSION
# Inside a JSON string the quotes would be escaped, so text from the sandbox cannot pass for this.
ALLOWED = b'"decision":"allow"'


class Selection(NamedTuple):
    """`since` is a `timestamp`."""

    allowed: bool = False
    task: str | None = None
    since: str = ""

    def includes(self, record: Record) -> bool:
        shown = self.allowed or record.decision == "deny"
        return shown and record.time >= self.since and self.task in (None, record.task)


def parse(line: bytes, path: str) -> Record | None:
    """None for a line that a full disk or a crash has damaged."""
    try:
        fields = json.loads(line)
        if fields["v"] > VERSION:
            raise PinfoldError(f"{path} was written by a newer pinfold. Upgrade pinfold to read it.")
        return from_fields(fields)
    except (ValueError, KeyError, TypeError):
        return None


class LogReader:
    """Each `read` goes on from where the last one stopped in each file."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._offsets: dict[str, int] = {}
        self.damaged = 0

    def read(self, paths: Iterable[str]) -> Iterator[tuple[Record, bytes]]:
        """Each selected record, with its line."""
        for path in paths:
            for line in self._new_lines(path):
                if not self._selection.allowed and ALLOWED in line and line.startswith(CURRENT):
                    continue
                record = parse(line, path)
                if record is None:
                    self.damaged += 1
                elif self._selection.includes(record):
                    yield record, line

    def _new_lines(self, path: str) -> Iterator[bytes]:
        offset = self._offsets.setdefault(path, 0)
        try:
            if os.stat(path).st_size <= offset:
                return
            with open(path, "rb") as file:
                file.seek(offset)
                for line in file:
                    if not line.endswith(b"\n"):
                        return  # Still being written, or cut off by SIGKILL.
                    self._offsets[path] += len(line)
                    yield line
        except FileNotFoundError:
            return  # A run has pruned it.
