"""Changes to vetted files: those, such as `.git/config`, that may change if the content passes a check.

The tree never has such a file open for writing. The gate checks the whole new content, and then lands it by
writing a file of its own, so nothing can change between the check and the use (TOCTOU).

A change that is not harmless is proposed to the supervisor, which lets it land, asks a person, or holds it.
"""

import contextlib
import errno
import itertools
import os
import signal
import stat
import time
from collections.abc import Callable

from fsguard.events import Content, ProcessInfo
from fsguard.linux.gate import holding, processes
from fsguard.linux.gate.call import Disposition, OpenedFile, Outcome, TrappedCall
from fsguard.linux.gate.calls.drafts import Draft, content_at, date, fill, overwrite, version_of
from fsguard.linux.gate.calls.takebacks import Takebacks
from fsguard.linux.gate.enforcer import Enforcer
from fsguard.linux.gate.holding import NEW_HEAD
from fsguard.linux.gate.resolver import PathResolver, Place, identity
from fsguard.linux.kernel import libc
from fsguard.linux.kernel.libc import AT_FDCWD, fail
from fsguard.linux.kernel.seccomp import DRAFT_SLOTS
from fsguard.rules import projects
from fsguard.rules.verdict import Verdict, Vetting
from fsguard.rules.vetting import check, gitkeys, gitplaces

_MOST_DRAFTS = 256
_MOST_REMEMBERED, _LARGEST_REMEMBERED = 1024, 1 << 18
_MFD_CLOEXEC = 1
_FALLBACK_SECONDS = 1.0
_DRAFT_NAME = b"pinfold-draft"


def _data(place: Place) -> bytes:
    return content.data if (content := content_at(place)) else b""


def _is_gits_own(verdict: Verdict) -> bool:
    """Whether git alone has a reason to touch this file, which it replaces by a rename."""
    return bool(verdict.vetting and verdict.vetting.format in ("git-config", "git-commondir", "git-link"))


def _is_marker(place: Place, verdict: Verdict) -> bool:
    """Whether this is an empty `.git` file, as uv keeps in its cache and opens for writing at each start."""
    return verdict.vetting == Vetting("git-link") and not (place.status and place.status.st_size)


class VettedFiles:
    """Checks and lands each way of changing a vetted file: a rename onto it, a write in place, a removal."""

    # Keeps a process from exiting with 0.
    fail_exit: Callable[[int], None]

    def __init__(self, resolver: PathResolver, enforcer: Enforcer) -> None:
        self._resolver = resolver
        self._enforcer = enforcer
        self._made: set[tuple[int, int]] = set()
        self._drafts: dict[tuple[int, int], Draft] = {}
        # What each file held before the run first changed it.
        self._first: dict[bytes, Content | None] = {}
        # The last rename that was refused: by which process, onto which path, and when.
        self._unrenamed: tuple[tuple[ProcessInfo, ...], bytes, float] = ((), b"", 0)
        self.takebacks = Takebacks(resolver, enforcer, self._write)

    def __bool__(self) -> bool:
        return bool(self._drafts)

    def review(self) -> None:
        """Lands the drafts whose last descriptor has gone unseen, as at an exit, an exec or a `dup2`."""
        for inode in [inode for inode, draft in self._drafts.items() if not draft.has_writers()]:
            self._retire(inode)

    def leave(self, thread: int) -> None:
        """Lands the drafts that this thread's process alone has open, for it is about to end."""
        with contextlib.suppress(OSError):
            if ours := {it[1] for it in self._drafts}.intersection(processes.written_by(thread)):
                process = processes.Status(thread).field(b"Tgid")
                ours -= processes.being_written(self._enforcer.chains.reaper, but=process)
            for inode in [it for it in self._drafts if it[1] in ours]:
                self._land_unheard(inode)

    def finish(self) -> None:
        """At the run's end, lands what has been written by the processes that are about to be killed."""
        for inode in list(self._drafts):
            self._retire(inode)

    def check_upkeep(self, call: TrappedCall, place: Place, verdict: Verdict) -> None:
        """Refuses a change to the mode or times of one of git's files, unless this run made that file."""
        if _is_gits_own(verdict) and not self._is_made(place):
            self._enforcer.refuse(call, "write", place.path, verdict)

    def check_removal(self, call: TrappedCall, place: Place, verdict: Verdict) -> None:
        is_nested = gitplaces.is_nested(place.path, self._enforcer.policy.files.workspace)
        if _is_gits_own(verdict) and not is_nested:
            self.check_upkeep(call, place, verdict)
        if _is_gits_own(verdict) and self._is_made(place):
            return
        self._vet(call, place, verdict, None)

    def _caller(self, call: TrappedCall) -> tuple[ProcessInfo, ...]:
        return self._enforcer.chains.of(call.thread)[:1]

    def check_mode(self, call: TrappedCall, place: Place, verdict: Verdict, mode: int) -> None:
        """For a held file, where the right to run it decides whether it starts."""
        if place.type == stat.S_IFREG and (place.existing().st_mode ^ mode) & stat.S_IXUSR:
            with self._resolver.entry(call, AT_FDCWD, place.path) as named:
                self._vet(call, named, verdict, Content(stat.S_IFREG | mode, _data(named)))
        elif mode & ~place.existing().st_mode & stat.S_IWOTH or ~mode & place.existing().st_mode & 0o500:
            self._enforcer.refuse(call, "write", place.path, verdict)

    def unlinked(self, before: os.stat_result) -> None:
        self._made.discard(identity(before))

    def land_file(self, call: TrappedCall, source: Place, destination: Place, verdict: Verdict) -> None:
        """Performs a rename onto a vetted name. The tree may have the source open, so a copy lands."""
        if source.type != stat.S_IFREG:
            self._enforcer.refuse(call, "write", destination.path, verdict)
        if destination.status and identity(destination.status) == identity(source.existing()):
            return  # The kernel leaves two names of one file as they are.
        with self._enforcer.journal.replacing(call, source):
            try:
                new = Content(source.existing().st_mode, _data(source))
                self.land(call, destination, verdict, new, source.status)
            except PermissionError:
                self._unrenamed = self._caller(call), destination.path, time.monotonic()
                raise
            os.unlink(source.name, dir_fd=source.descriptor)

    def open_draft(
        self, call: TrappedCall, place: Place, verdict: Verdict, flags: int, mode: int
    ) -> OpenedFile:
        """Performs an open for writing. The tree gets a memfd, whose content lands when it is closed."""
        if not place.name or place.type not in (0, stat.S_IFREG) or flags & os.O_ACCMODE == os.O_RDONLY:
            self._enforcer.refuse(call, "write", place.path, verdict)
        if place.status and not _is_marker(place, verdict):
            self.check_upkeep(call, place, verdict)
        # A draft can be read, whatever it was opened for.
        if place.status and not flags & os.O_TRUNC:
            self._enforcer.check(call, "read", place.path, self._enforcer.on_read(place))
        # An agent writes in place if its rename fails. It hears of an error from `open`, if not from `close`.
        (*refused, then), self._unrenamed = self._unrenamed, ((), b"", 0)
        if refused == [self._caller(call), place.path] and time.monotonic() - then < _FALLBACK_SECONDS:
            fail(errno.EACCES)
        is_free = (
            not processes.is_in_use(call.thread, it) or self._is_refused(call, it) for it in DRAFT_SLOTS
        )
        slot = next(itertools.compress(DRAFT_SLOTS, is_free), 0) or fail(errno.EMFILE)
        if len(self._drafts) >= _MOST_DRAFTS:
            fail(errno.ENFILE)
        old = b"" if flags & os.O_TRUNC else _data(place)
        mode = place.status.st_mode if place.status else mode & ~processes.umask_of(call.thread)
        with open(libc.syscall("memfd_create", _DRAFT_NAME, _MFD_CLOEXEC), "wb", buffering=0) as memory:
            # A memfd's first descriptor does not count as a writer, so the tree gets another.
            link = b"self/fd/%d" % memory.fileno()
            ours, theirs = os.open(link, os.O_RDONLY), os.open(link, flags & (os.O_ACCMODE | os.O_APPEND))
            fill(memory.fileno(), Content(mode, old), None if flags & os.O_TRUNC else place.status)
        self._drafts[identity(os.fstat(ours))] = Draft(ours, place, call, verdict, flags)
        # Git checks each `close`. This also notes the caller for the log, should it have gone by then.
        call.leaves_draft = self._enforcer.git_command(call) is None
        return OpenedFile(theirs, flags, slot)

    def _is_refused(self, call: TrappedCall, slot: int) -> bool:
        """A `close` that was refused has left the descriptor open, though its program counts it as closed."""
        link = b"%d/fd/%d" % (call.thread, slot)
        with contextlib.suppress(OSError):
            is_draft = os.readlink(link).startswith(b"/memfd:" + _DRAFT_NAME)
            return is_draft and identity(os.stat(link)) not in self._drafts
        return False

    def close(self, call: TrappedCall, slot: int) -> Outcome:
        """Lands the draft, if this is the caller's last descriptor of one, so that a refusal is its error.

        Continuing is safe: `close` reads no memory.
        """
        try:
            inode = identity(status := os.stat(b"%d/fd/%d" % (call.thread, slot)))
        except OSError:
            return Disposition.CONTINUE
        # Any other file can have this number too, and must close as usual. Before Linux 5.19 the tracer can
        # make a caller repeat the call that was refused.
        if inode not in self._drafts:
            return -errno.EACCES if self._is_refused(call, slot) else Disposition.CONTINUE
        if processes.copies_of(call.thread, status) > 1:
            call.leaves_draft = True  # A shell closes this one first, and writes through a duplicate.
            return Disposition.CONTINUE
        try:
            self._land_draft(call, self._drafts[inode])
        except OSError:
            draft = self._drafts.pop(inode)
            # Rust's files, and Python's that are left to the collector, take no notice of the error.
            if self._enforcer.git_command(call) is None:
                holding.explain(draft.opener, draft.path)
                self.fail_exit(draft.process)
                call.leaves_draft = True  # The answer waits for the tracer.
            draft.discard()
            raise
        return Disposition.CONTINUE

    def refuses_write(self, thread: int, slot: int, size: int) -> bool:
        """Whether a `write` that has just been made is to fail. Bun heeds no later call's result."""
        try:
            draft = self._drafts.get(inode := identity(os.stat(b"%d/fd/%d" % (thread, slot))))
            if not (draft and draft.may_be_buns):
                return False
            draft.may_be_buns, (content, mode) = False, draft.state()
            with self._resolver.entry(draft.call, AT_FDCWD, draft.path) as place:
                if processes.is_bun(draft.process) and (verdict := self._enforcer.on_write(place)).vetting:
                    try:
                        self._vet(draft.call, place, verdict, Content(mode, content[:size]))
                    except PermissionError:
                        self._drafts.pop(inode).discard()
                        return True
        except OSError:
            pass  # What lands is judged at `close` in any case.
        return False

    def fstat(self, call: TrappedCall, slot: int) -> Outcome:
        """Fails for a draft of git's, which then looks at the file that has landed.

        With the draft's inode in its index, git would take the file for changed, and stop a rebase.
        """
        with contextlib.suppress(OSError):
            status = os.stat(b"%d/fd/%d" % (call.thread, slot))
            if identity(status) in self._drafts and self._enforcer.git_command(call) is not None:
                return -errno.EIO
        return Disposition.CONTINUE

    def _retire(self, inode: tuple[int, int]) -> None:
        self._land_unheard(inode)
        if draft := self._drafts.pop(inode, None):
            draft.discard()

    def _land_unheard(self, inode: tuple[int, int]) -> None:
        """No call is left to fail, as after a shell's redirection, so the writer is interrupted instead."""
        draft = self._drafts[inode]
        try:
            self._land_draft(draft.call, draft)
        except OSError as error:
            self.fail_exit(draft.process)  # It may ignore the signal, or be about to exit.
            holding.explain(draft.opener, draft.path, signal.SIGINT)
            if error.errno != errno.EACCES or error.filename:  # A refusal is in the log already.
                verdict = draft.verdict._replace(reason=f"it could not be saved: {error.strerror}")
                self._enforcer.record_refusal(draft.call, "write", draft.path, verdict)
            self._drafts.pop(inode).discard()

    def _land_draft(self, call: TrappedCall, draft: Draft) -> None:
        before, draft.judged = draft.judged, draft.state()
        times = os.fstat(draft.descriptor)
        dated, draft.dated = draft.dated, times.st_mtime_ns
        if before == draft.judged:
            if dated != draft.dated:
                self._touch(call, draft.path, times, draft)
            return
        content, mode = draft.judged
        with self._resolver.entry(call, AT_FDCWD, draft.path) as place:
            verdict = self._enforcer.on_write(place)
            if not verdict.vetting:
                self._enforcer.refuse(call, "write", place.path, draft.verdict)
            # Another writer may have come in between. Outside, its change would outlast these two kinds.
            if not content and before is None and version_of(place) != draft.opened_over:
                return
            base = before[0] if before else b""
            if draft.appends and content.startswith(base) and place.type == stat.S_IFREG:
                content = _data(place) + content[len(base) :]
            self.land(call, place, verdict, Content(mode, content), times, draft)

    def _vet(self, call: TrappedCall, place: Place, verdict: Verdict, new: Content | None) -> Content | None:
        """Checks a vetted file's `new` content, and proposes to the supervisor what is not plainly harmless.

        Returns only if the change may be made, and gives what is there now.
        """
        assert verdict.vetting
        takes_links = verdict.vetting.covers or verdict.is_project_setting
        if place.unlinked or place.type not in (0, stat.S_IFREG, *[stat.S_IFLNK] * takes_links):
            self._enforcer.refuse(call, "write", place.path, verdict)
        old = content_at(place)
        if len(self._first) < _MOST_REMEMBERED and len(old.data if old else b"") <= _LARGEST_REMEMBERED:
            self._first.setdefault(place.path, old)
        reason = self._refusal(call, place, verdict.vetting, old, new)
        if (
            reason is not None
            and self._refusal(call, place, verdict.vetting, self._first.get(place.path, old), new) is None
        ):
            reason = None
        redirects = (
            reason is None and verdict.vetting.format == "git-config" and self._redirects(place, old, new)
        )
        if reason is None and not redirects:
            return old
        verdict = verdict._replace(reason=reason or verdict.reason)
        is_whole = all(len(it.data) <= check.LARGEST for it in (old, new) if it)
        # A yes to these would lead git to a config and hooks that no rule protects.
        if verdict.vetting in (Vetting("git-link"), Vetting("git-commondir")) or not is_whole:
            self._enforcer.refuse(call, "write", place.path, verdict)
        event = self._enforcer.event(call, "write", place.path, verdict)
        removed = self.takebacks.removed(call, place.path)
        is_allowed = self._enforcer.holding.propose(event, old or removed, new, redirects)
        with self._resolver.entry(call, AT_FDCWD, place.path) as again:
            if is_allowed and version_of(again) == version_of(place):
                return old
        self.takebacks.put_back(call, place.path)
        if is_allowed is not False:
            reason = "it was changed outside meanwhile" if is_allowed else verdict.reason
            self._enforcer.record_refusal(call, "write", place.path, verdict._replace(reason=reason))
        self._enforcer.stop_checkout(call, place.path)
        fail(errno.EACCES)

    def _refusal(
        self, call: TrappedCall, place: Place, vetting: Vetting, old: Content | None, new: Content | None
    ) -> str | None:
        if new and (new.is_link or (old and old.is_link)):
            return None if old == new else ""
        if vetting.covers and old and new and old.git_mode != new.git_mode:
            return ""
        if holding.is_plain_package(
            self._enforcer.policy.files, place.path, vetting, new.data if new else None
        ):
            return None
        return check.refusal(
            vetting,
            place.path,
            old.data if old else None,
            new.data if new else None,
            self._enforcer.policy.files,
            lambda it: self._resolver.real_path(call, it),
            made_by_run=self._is_made(place),
        )

    def _is_made(self, place: Place) -> bool:
        return place.status is None or identity(place.status) in self._made

    def _redirects(self, place: Place, old: Content | None, new: Content | None) -> bool:
        """Whether a push may go elsewhere after this change, in a repository that the run has not made."""
        if not new or old == new or (self._is_made(place) and place.name == b"config"):
            return False
        return gitkeys.push_settings(old.data if old else b"") != gitkeys.push_settings(new.data)

    def _adopt_bare(self, call: TrappedCall, head: Place, verdict: Verdict) -> None:
        """Before a HEAD makes a repository of a folder: checks what git would obey there, as if it were new.

        The tree may have those files open, so each is replaced by a copy.
        """
        folder = os.path.dirname(head.path)
        with self._resolver.entry(call, AT_FDCWD, folder + b"/hooks") as hooks:
            names = os.listdir(hooks.path) if hooks.type == stat.S_IFDIR else []
            if hooks.type == stat.S_IFLNK or not all(name.endswith(b".sample") for name in names):
                self._enforcer.refuse(call, "write", head.path, verdict)
        for name in projects.BARE_CONFIGS:
            with self._resolver.entry(call, AT_FDCWD, folder + b"/" + name) as place:
                content = content_at(place) if place.type == stat.S_IFREG and name == b"config" else None
                is_harmless = content and not check.refusal(
                    Vetting("git-config"),
                    place.path,
                    None,
                    content.data,
                    self._enforcer.policy.files,
                    bytes,
                    True,
                )
                if place.status and not is_harmless:
                    self._enforcer.refuse(call, "write", head.path, verdict)
                if content:
                    self._made.add(self._write(call, place, content))

    def land(
        self,
        call: TrappedCall,
        place: Place,
        verdict: Verdict,
        new: Content,
        times: os.stat_result | None = None,
        draft: Draft | None = None,
    ) -> None:
        if verdict == NEW_HEAD:
            self._adopt_bare(call, place, verdict)
            self._write(call, place, new)
        elif self._vet(call, place, verdict, new) != new:
            if not place.status:
                self.takebacks.changing(call, place)
            made, landed = self._is_made(place), self._write(call, place, new, times, draft)
            # Inode numbers are used again.
            self._made.add(landed) if made else self._made.discard(landed)
        elif times:
            self._touch(call, place.path, times, draft)
        self._enforcer.note(call, "write", place.path, verdict._replace(action="allow", reason="vetted"))

    def _touch(self, call: TrappedCall, path: bytes, times: os.stat_result, draft: Draft | None) -> None:
        """For a write that leaves the content as it is. Build tools and watchers go by the new times."""
        with contextlib.suppress(OSError), self._resolver.entry(call, AT_FDCWD, path) as place:
            link, status = place.pin(), place.existing()
            is_free = draft.may_change(status) if draft else status.st_nlink == 1
            if is_free and place.path == path and place.type == stat.S_IFREG:
                if self._enforcer.journal.knows(place):
                    self._enforcer.journal.changing(call, place)
                date(link, times)

    def _write(
        self,
        call: TrappedCall,
        place: Place,
        new: Content,
        times: os.stat_result | None = None,
        draft: Draft | None = None,
    ) -> tuple[int, int]:
        if draft and draft.must_overwrite(place):
            self._enforcer.journal.changing(call, place)
            overwrite(place, _data(place), new, times)
        else:
            with self._enforcer.journal.replacing(call, place):
                if new.is_link:
                    os.symlink(new.data, place.name, dir_fd=place.descriptor)
                else:
                    place.replace(lambda file: fill(file, new, times, place if draft else None))
        self._enforcer.hooks.landed(place.path)
        return identity(os.lstat(place.name, dir_fd=place.descriptor))
