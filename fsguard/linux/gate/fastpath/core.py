"""Drives the C core: tells it what earlier calls have shown to be plain, and records what it has done."""

import collections
import functools
import itertools
import os
import time
from collections.abc import Iterable
from typing import Any

from fsguard.events import Event, EventKind, ProcessInfo
from fsguard.linux.gate.call import NAMES, TrappedCall
from fsguard.linux.gate.parts import Parts
from fsguard.linux.kernel._abi import ffi
from fsguard.linux.kernel.features import Features
from fsguard.rules import globs
from fsguard.rules.paths import PRIVATE
from fsguard.rules.projects import BARE_MARKS
from fsguard.rules.zones import Zone, zone_beneath

# c/core.h has these too.
_ZONES, _ACTORS, _NOTE_BYTES = 64, 64, 1 << 16
_READ, _WRITE, _NOTE_READS, _NOTE_WRITES, _READS_CONTINUE, _KEEP, _FRESH = 1, 2, 4, 8, 16, 32, 64
# As for a process chain: an exit or a new parent is not seen.
_ACTOR_SECONDS = 1.0
# Finding a zone takes a walk from the root, and a path can be 2,000 folders deep.
_DEEPEST_ZONE = 32
_MAKING = tuple(b"write %d " % number for number, name in NAMES.items() if name.startswith("mkdir"))
# The calls for which the core can write the journal's record.
_RECORDED = ("unlink", "unlinkat", "rmdir", "open", "openat")


def _strings(texts: Iterable[bytes]) -> Any:
    """C strings, up to an empty one."""
    return ffi.new("char[]", b"\0".join([*texts, b""]))


class Core:
    """The C core's state, as Python sees it.

    A zone is a folder in which the core may act. An actor is a thread whose process chain is known, so that
    the core's notes of what it did can be logged under it.
    """

    def __init__(self, features: Features, parts: Parts) -> None:
        self._library, self._enforcer, self._entries = features.core, parts.enforcer, parts.entries
        self._takebacks = parts.vetted.takebacks
        self._notes = ffi.new("char[]", _NOTE_BYTES)
        self._core = self._library.core_new(self._notes, features.synchronous_wake)
        # Each with the C strings that the core points at.
        self._zones: list[tuple[Zone, Any, Any]] = []
        self._actors: dict[int, tuple[int, tuple[ProcessInfo, ...], str]] = {}
        self._actors_expire = 0.0
        self._journal_strings: list[Any] = []
        self._zone_beneath = functools.lru_cache(maxsize=1024)(self._find_zone)

    def serve(self, listener: int, notice: Any, interrupt: int) -> bool:
        """Until a call, in `notice`, is Python's to serve. False if the listener has hung up instead."""
        return bool(self._library.core_serve(self._core, listener, notice, interrupt))

    def take_turn(self) -> None:
        """Keeps the core and every other thread waiting. All but `serve` and `set_traced` need a turn."""
        if size := self._library.core_take_turn(self._core):
            self._read_notes(ffi.unpack(self._notes, size))

    def end_turn(self) -> None:
        self._library.core_end_turn(self._core)

    def set_traced(self, thread: int, is_traced: bool) -> None:
        self._library.core_set_traced(self._core, thread, is_traced)

    def served(self) -> int:
        return int(self._library.core_served(self._core))

    def takes_notes(self) -> bool:
        return bool(self._actors)

    def review(self) -> None:
        if self._actors and time.monotonic() > self._actors_expire:
            self._forget_actors()

    def learn(self, call: TrappedCall) -> None:
        """Give the core the widest zone around what Python has just allowed, so that it serves the next."""
        if call.name in ("execve", "execveat"):
            if call.thread in self._actors:
                self._library.core_set_actor(self._core, self._actors.pop(call.thread)[0], 0)
        elif call.name == "sched_setaffinity":
            self._library.core_leave_cpus_alone(self._core)
        elif call.allowed:
            kind, path = call.allowed
            names = path.split(b"/", _DEEPEST_ZONE)[:-1]
            folders = itertools.accumulate(names, lambda above, name: above + b"/" + name)
            journal = self._enforcer.journal
            wanted = _WRITE if kind == "write" else _READ
            is_recorded = self._has_journal() and kind == "write" and call.name in _RECORDED
            if is_recorded and not journal.is_free(os.path.dirname(path)):
                wanted |= _KEEP
            for folder in folders:
                zone = self._zone_beneath(folder) if wanted != _WRITE or journal.is_free(folder) else None
                if zone and (rights := self._rights(zone)) & wanted and zone.covers(path):
                    self._add(zone, rights)
                    if rights & (_NOTE_WRITES if kind == "write" else _NOTE_READS):
                        self._introduce(call)
                    if not rights & wanted & _KEEP:
                        return
                    wanted = _WRITE  # A folder further down may need no keeping.

    def forget(self) -> None:
        self._forget_zones()
        self._zone_beneath.cache_clear()

    def _has_journal(self) -> bool:
        """Gives the core the journal, as soon as there is one on disk."""
        if not self._journal_strings and (opened := self._enforcer.journal.for_core()):
            figures, *texts = opened
            self._journal_strings = [_strings(it) for it in texts]
            self._library.core_set_journal(self._core, *figures, *self._journal_strings)
            self._forget_zones()  # None of them lets the core keep a file.
        return bool(self._journal_strings)

    def _find_zone(self, folder: bytes) -> Zone | None:
        special = self._enforcer.special_paths()
        is_memory = globs.within(folder, b"/dev/shm")  # Unlike the rest of /dev, it has plain files.
        if any(globs.within(folder, path) and not (is_memory and path == b"/dev") for path in special):
            return None
        mounts = (mount.path for mount in self._enforcer.layout.mounts)
        files, folders = self._enforcer.policy.files, self._enforcer.holding.folders
        is_exempt = bool(folders.exempting(files, folder + b"/"))
        zone = zone_beneath(files, folder, (*special, *mounts), is_exempt)
        marks = self._enforcer.special_marks() | (set() if self._is_apart(folder) else BARE_MARKS)
        return zone and zone._replace(marks=zone.marks | marks)

    def _is_apart(self, folder: bytes) -> bool:
        """Whether none of the user's projects can lie beneath it."""
        files, slashed = self._enforcer.policy.files, folder + b"/"
        is_foreign = self._enforcer.holding.folders.is_foreign(files, slashed)
        return b"/.git/" in slashed or (is_foreign and not files.workspace.startswith(slashed))

    def _rights(self, zone: Zone) -> int:
        if zone.read.action != "allow":
            return 0
        audit = self._enforcer.policy.audit_reads
        writable = zone.write.action == "allow" and not zone.write.vetting
        writable = writable and self._enforcer.holding.is_plain(self._enforcer.policy.files, zone.folder)
        journal = self._enforcer.journal
        changing = _WRITE if journal.is_free(zone.folder) else _KEEP * self._has_journal()
        return (
            _READ
            | writable * (changing | _FRESH * journal.is_fresh(zone.folder))
            | _NOTE_READS * (audit and zone.read is not PRIVATE)
            | _NOTE_WRITES * (writable and zone.write is not PRIVATE)
            | _READS_CONTINUE * self._enforcer.read_continues(zone.folder or b"/")
        )

    def _add(self, zone: Zone, rights: int) -> None:
        if any(known is zone for known, *_ in self._zones):
            return
        if len(self._zones) == _ZONES:
            self._forget_zones()
        marks = sorted(zone.marks, key=lambda it: it.startswith(b"/."))
        self._zones.append((zone, _strings([zone.folder + b"/"]), _strings(marks)))
        self._library.core_set_zone(self._core, len(self._zones) - 1, *self._zones[-1][1:], rights)

    def _forget_zones(self) -> None:
        for number in range(len(self._zones)):
            self._library.core_set_zone(self._core, number, ffi.NULL, ffi.NULL, 0)
        self._zones.clear()

    def _introduce(self, call: TrappedCall) -> None:
        """The chain is taken now, since the thread may have gone by the time that its notes are read."""
        if call.thread in self._actors or self._takebacks.follows(call):
            return
        if len(self._actors) == _ACTORS:
            self._forget_actors()
        if not self._actors:
            self._actors_expire = time.monotonic() + _ACTOR_SECONDS
        number = min(set(range(_ACTORS)) - {actor[0] for actor in self._actors.values()})
        self._actors[call.thread] = (number, self._enforcer.chains.of(call.thread), call.listener.task)
        self._library.core_set_actor(self._core, number, call.thread)

    def _forget_actors(self) -> None:
        for number, *_ in self._actors.values():
            self._library.core_set_actor(self._core, number, 0)
        self._actors.clear()

    def _note_folders(self, name: str, zone: bytes, paths: list[bytes]) -> None:
        files, folders = self._enforcer.policy.files, self._enforcer.holding.folders
        if name in ("rmdir", "unlinkat") and not self._is_apart(zone):
            folders.remove(files, zone, paths)
        elif name.startswith("mkdir") and not folders.exempting(files, zone + b"/"):
            for path in paths:
                folders.add(files, path)

    def _read_notes(self, text: bytes) -> None:
        """Turns the C core's notes of the calls that it has served into events and the journal's records.

        Each note is four words, and an absolute path or a slash and an inode's number.
        """
        grouped = collections.defaultdict(list)
        for note in text.split(b"\0")[:-1]:
            head, _, rest = note.partition(b"/")
            grouped[head].append(rest)
        actors = {number: (chain, task) for number, chain, task in self._actors.values()}
        # Grouping has lost their order. A folder that was both removed and made must not pass for a new one.
        for head, rests in sorted(grouped.items(), key=lambda it: it[0].startswith(_MAKING)):
            word, *figures = head.decode().split()
            if word == "own":
                self._enforcer.journal.own(map(int, rests))
                continue
            if word == "gone":
                rest_of_status = (*map(int, figures), 0, 0, 0, 0, 0)
                for it in rests:
                    self._entries.forget(os.stat_result((0, int(it), *rest_of_status)))
                continue
            paths = b"/" + b"\0/".join(rests)
            if word == "added":
                self._enforcer.journal.added(paths.split(b"\0"), int(figures[0]))
                continue
            syscall, zone, actor = map(int, figures)
            kind: EventKind = "read" if word == "read" else "write"
            self._note_folders(NAMES[syscall], self._zones[zone][0].folder, paths.split(b"\0"))
            path, *further = os.fsdecode(paths).split("\0")
            verdict = getattr(self._zones[zone][0], kind)
            self._enforcer.events.append(
                Event(kind, path, NAMES[syscall], verdict, *actors[actor], (), tuple(further))
            )
