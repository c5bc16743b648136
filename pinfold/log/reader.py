"""Streams records out of log files, in memory that does not grow with their size."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from pinfold.errors import PinfoldError
from pinfold.log.record import VERSION, Record, from_fields, is_allowed_line
from pinfold.log.retention import DENIALS_SUFFIX, denials_file

BYTES_AT_ONCE = 1 << 16
MOST_MERGED = 4096
# A line as the writer spells it: its time, target and count, then all from its task to the acting program's
# id, and that program. Text from the sandbox cannot pass for a field, as its quotes are escaped.
_LINE = (
    rb'\{"v":%d,"time":"([^"]*+)","target":("[^"]*+"),"count":([0-9]{1,18}),"run":"[^"]*+",([^{]*+)'
    rb'(?:\Z|\{"pid":[0-9]++,"program":"([^"]*+)","a)' % VERSION
)


class Selection(NamedTuple):
    """Which records to read: denials, and `allowed` ones too if asked. `since` is a `timestamp`."""

    allowed: bool = False
    task: str | None = None
    since: str = ""

    def includes(self, record: Record) -> bool:
        shown = self.allowed or record.decision == "deny"
        return shown and record.time >= self.since and self.task in (None, record.task)


def checked_time(text: str) -> str:
    """Raises ValueError for what is not a `timestamp`."""
    if not (text.endswith("Z") and 1 < datetime.fromisoformat(text).year < 9999):
        raise ValueError
    return text


def checked(record: Record) -> Record:
    """Raises TypeError or ValueError for a field that could not be shown."""
    texts = [*record[:6], record.route, record.operation, record.task, record.run, record.time, record.cause]
    texts += (*record.arguments, record.answer.choice if record.answer else "")
    for process in record.process:
        texts += (process.program, *process.arguments)
    "".join(texts)  # It checks their types in C.
    if type(record.repeats) is not int or not isinstance(record.port, int | None):
        raise TypeError
    if not record.kind.isprintable():
        raise ValueError
    checked_time(record.time)
    return record


def parse(line: bytes, path: str) -> Record | None:
    """None for a line that a full disk or a crash has damaged."""
    try:
        fields = json.loads(line.decode())
        if fields["v"] > VERSION:
            raise PinfoldError(f"{path} was written by a newer pinfold. Upgrade pinfold to read it.")
        return checked(from_fields(fields))
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


class Alike:
    """Lines that `read_merged` takes for one. The latest has this `time`, and is that `number` of all lines.

    `like` says the rest. Without a `target`, it is the whole record.
    """

    __slots__ = ("count", "like", "number", "target", "time")

    def __init__(self, like: Record, number: int, time: bytes = b"", target: bytes = b"", count: int = 0):
        self.like, self.number, self.time, self.target, self.count = like, number, time, target, count

    def record(self) -> Record | None:
        if not self.target:
            return self.like
        try:
            target, time = json.loads(self.target.decode()), self.like.time
        except ValueError:
            return None
        with contextlib.suppress(ValueError):  # One damaged time must not take the others' count with it.
            time = checked_time(self.time.decode())
        return self.like._replace(target=target, time=time, repeats=self.count)


class LogReader:
    """Reads runs' logs. Each `read` goes on from where the last one stopped, as `tail -f` does."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._offsets: dict[str, int] = {}
        self._sources: dict[str, str] = {}
        self.damaged = 0

    def read(self, logs: Iterable[str]) -> Iterator[tuple[Record, bytes]]:
        """Each selected record, with its line. `logs` are as `log_files` gives them."""
        for path in map(self._source, logs):
            for line in self._lines(path):
                if (record := self._parse(line, path)) and self._selection.includes(record):
                    yield record, line

    def read_merged(self, logs: Iterable[str]) -> Iterator[Record]:
        """As `read`, for grouping. Parsing is most of the cost, and a large log says few things many times.

        So records that differ only in time, run and the processes around the acting program come as one,
        with the latest time and all their `repeats`. Its run and processes may be a similar record's.
        """
        seen: dict[object, Alike] = {}
        parsed: dict[object, Record] = {}
        match, since, number = re.compile(_LINE).match, self._selection.since.encode(), 0
        for path in map(self._source, logs):
            for line in self._lines(path):
                number += 1
                if line.endswith(b"]}\n") and (found := match(line)):
                    time, target, count, rest, program = found.groups()
                    if time < since:
                        continue
                    if alike := seen.get(key := (target, rest, program)):
                        alike.count += int(count)
                        if time >= alike.time:
                            alike.time, alike.number = time, number
                    elif like := parsed.get((rest, program)) or self._parse(line, path):
                        parsed[rest, program], seen[key] = like, Alike(like, number, time, target, int(count))
                elif record := self._parse(line, path):
                    seen[number] = Alike(record, number)
                if len(seen) >= MOST_MERGED:
                    yield from self._in_order(seen.values())
                    seen, parsed = {}, {}
        yield from self._in_order(seen.values())

    def _in_order(self, merged: Iterable[Alike]) -> Iterator[Record]:
        for alike in sorted(merged, key=lambda it: it.number):
            if not (record := alike.record()):
                self.damaged += 1
            elif self._selection.includes(record):
                yield record

    def _parse(self, line: bytes, path: str) -> Record | None:
        record = parse(line, path)
        self.damaged += record is None
        return record

    def _lines(self, path: str) -> Iterator[bytes]:
        lines = itertools.chain.from_iterable(self._new_lines(path))
        has_unwanted = not (self._selection.allowed or path.endswith(DENIALS_SUFFIX))
        return itertools.filterfalse(is_allowed_line, lines) if has_unwanted else lines

    def _source(self, log: str) -> str:
        """Which of a run's two files to read. The choice stays, or records would be read twice."""
        if log not in self._sources:
            files = (log, denials_file(log)) if self._selection.allowed else (denials_file(log), log)
            self._sources[log] = next(filter(os.path.exists, files), log)
        return self._sources[log]

    def _new_lines(self, path: str) -> Iterator[list[bytes]]:
        offset = self._offsets.setdefault(path, 0)
        try:
            if os.stat(path).st_size <= offset:
                return
            with open(path, "rb", BYTES_AT_ONCE) as file:
                file.seek(offset)
                while lines := file.readlines(BYTES_AT_ONCE):
                    if not lines[-1].endswith(b"\n"):  # Still being written, or cut off by SIGKILL.
                        self._offsets[path] = file.tell() - len(lines.pop())
                        yield lines
                        return
                    self._offsets[path] = file.tell()
                    yield lines
        except FileNotFoundError:
            return  # A run has pruned it.
