"""Drives _core.c: tells it what earlier calls have shown to be plain, and records what it has done."""

import collections
import functools
import itertools
import os
import select
import time
from collections.abc import Iterable
from typing import Any

from fsguard import globs
from fsguard.events import Event, EventKind, Process
from fsguard.linux._abi import ffi
from fsguard.linux.gate.call import NAMES, Call
from fsguard.linux.gate.intake import Intake
from fsguard.linux.gate.parts import Parts
from fsguard.linux.gate.rulings import LANDING_PREFIX
from fsguard.paths import PRIVATE
from fsguard.zones import Zone, zone_beneath

# _core.c has these too.
_ZONES, _ACTORS, _NOTE_BYTES = 64, 64, 1 << 16
_READ, _WRITE, _NOTE_READS, _NOTE_WRITES, _READS_CONTINUE = 1, 2, 4, 8, 16
# As for a process chain: an exit or a new parent is not seen.
_ACTOR_SECONDS = 1.0
# Without namespaces, the other runs' temp folders are closed by their names, which no rule mentions.
_RUN_FOLDER = b"/pinfold-"
# Finding a zone takes a walk from the root, and a path can be 2,000 folders deep.
_DEEPEST_ZONE = 32


class CoreIntake(Intake):
    def __init__(self, others: Iterable[int], library: Any, parts: Parts) -> None:
        super().__init__(others)
        self._library, self._rulings, self._entries = library, parts.rulings, parts.entries
        self._notes, self._notice = ffi.new("char[]", _NOTE_BYTES), ffi.new("char[80]")
        self._core = library.core_new(self._notes)
        # Each with the C strings that the core points at.
        self._zones: list[tuple[Zone, Any, Any]] = []
        self._actors: dict[int, tuple[int, tuple[Process, ...], str]] = {}
        self._actors_expire = 0.0
        self._zone_beneath = functools.lru_cache(maxsize=1024)(self._find_zone)

    def wait(self, milliseconds: int) -> tuple[list[Call], list[int]]:
        if self._actors and time.monotonic() > self._actors_expire:
            self._forget_actors()
        if self._actors and milliseconds < 0:
            milliseconds = int(_ACTOR_SECONDS * 1000)
        watched, count = self._watched, len(self.listeners)
        place = self._library.core_poll(self._core, watched, len(watched), count, milliseconds, self._notice)
        if size := self._library.core_take_notes(self._core):
            self._read_notes(ffi.unpack(self._notes, size))
        ready = [
            it.fd for it in watched if it.revents & select.POLLHUP or (it.revents and it.fd in self._others)
        ]
        return [self.listeners[watched[place].fd].call_in(self._notice)] if place >= 0 else [], ready

    def learn(self, call: Call) -> None:
        if call.name in ("execve", "execveat"):
            if call.thread in self._actors:
                self._library.core_set_actor(self._core, self._actors.pop(call.thread)[0], 0)
        elif call.allowed:
            kind, path = call.allowed
            names = path.split(b"/", _DEEPEST_ZONE)[:-1]
            folders = itertools.accumulate(names, lambda above, name: above + b"/" + name)
            for zone in filter(None, map(self._zone_beneath, folders)):
                rights = self._rights(zone)
                if rights & (_WRITE if kind == "write" else _READ) and zone.covers(path):
                    self._add(zone, rights)
                    if rights & (_NOTE_WRITES if kind == "write" else _NOTE_READS):
                        self._introduce(call)
                    return

    def forget(self) -> None:
        self._forget_zones()
        self._zone_beneath.cache_clear()

    def _watch(self) -> None:
        self._watched = ffi.new(
            "struct pollfd[]", [(it, select.POLLIN) for it in (*self.listeners, *self._others)]
        )

    def _find_zone(self, folder: bytes) -> Zone | None:
        special = self._rulings.special_paths()
        if any(globs.within(folder, path) for path in special):
            return None
        mounts = (mount.path for mount in self._rulings.layout.mounts)
        zone = zone_beneath(self._rulings.policy.files, folder, (*special, *mounts))
        return zone and zone._replace(marks=zone.marks | {LANDING_PREFIX, _RUN_FOLDER})

    def _rights(self, zone: Zone) -> int:
        if zone.read.action != "allow":
            return 0
        layout, audit = self._rulings.layout, self._rulings.policy.audit_reads
        writable = zone.write.action == "allow" and not zone.write.vetting
        return (
            _READ
            | _WRITE * writable
            | _NOTE_READS * (audit and zone.read is not PRIVATE)
            | _NOTE_WRITES * (writable and zone.write is not PRIVATE)
            | _READS_CONTINUE * (layout.reads != "held" and layout.grants_read(zone.folder or b"/"))
        )

    def _add(self, zone: Zone, rights: int) -> None:
        if any(known is zone for known, *_ in self._zones):
            return
        if len(self._zones) == _ZONES:
            self._forget_zones()
        strings = (ffi.new("char[]", text) for text in (zone.folder + b"/", b"\0".join([*zone.marks, b""])))
        self._zones.append((zone, next(strings), next(strings)))
        self._library.core_set_zone(self._core, len(self._zones) - 1, *self._zones[-1][1:], rights)

    def _forget_zones(self) -> None:
        for number in range(len(self._zones)):
            self._library.core_set_zone(self._core, number, ffi.NULL, ffi.NULL, 0)
        self._zones.clear()

    def _introduce(self, call: Call) -> None:
        """The chain is taken now, since the thread may have gone by the time that its notes are read."""
        if call.thread in self._actors:
            return
        if len(self._actors) == _ACTORS:
            self._forget_actors()
        if not self._actors:
            self._actors_expire = time.monotonic() + _ACTOR_SECONDS
        number = min(set(range(_ACTORS)) - {actor[0] for actor in self._actors.values()})
        self._actors[call.thread] = (number, self._rulings.chains.of(call.thread), call.listener.task)
        self._library.core_set_actor(self._core, number, call.thread)

    def _forget_actors(self) -> None:
        for number, *_ in self._actors.values():
            self._library.core_set_actor(self._core, number, 0)
        self._actors.clear()

    def _read_notes(self, text: bytes) -> None:
        """Each note is four words and an absolute path."""
        grouped = collections.defaultdict(list)
        for note in os.fsdecode(text).split("\0")[:-1]:
            head, slash, rest = note.partition("/")
            grouped[head].append(slash + rest)
        actors = {number: (chain, task) for number, chain, task in self._actors.values()}
        for head, (path, *further) in grouped.items():
            word, *figures = head.split()
            if word == "gone":
                self._entries.forget(os.stat_result((0, *map(int, figures), 0, 0, 0, 0, 0, 0)))
                continue
            syscall, zone, actor = map(int, figures)
            kind: EventKind = "read" if word == "read" else "write"
            verdict = getattr(self._zones[zone][0], kind)
            self._rulings.events.append(
                Event(kind, path, NAMES[syscall], verdict, *actors[actor], (), tuple(further))
            )
