"""Calls that add, remove or move names in folders."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from functools import partial

from fsguard.events import Content
from fsguard.linux.gate import processes
from fsguard.linux.gate.call import TrappedCall
from fsguard.linux.gate.calls.hard_links import HardLinks
from fsguard.linux.gate.calls.vetted import VettedFiles
from fsguard.linux.gate.enforcer import Enforcer
from fsguard.linux.gate.holding import NEW_HEAD, UNANNOUNCED, data_at, has_git_names, is_plain_package
from fsguard.linux.gate.resolver import PathResolver, Place
from fsguard.linux.kernel import libc
from fsguard.linux.kernel.libc import AT_EMPTY_PATH, AT_FDCWD, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, fail
from fsguard.rules import changes, projects
from fsguard.rules.paths import FilePolicy
from fsguard.rules.verdict import Verdict, built_in

_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2
_DOTS = (b".", b"..")
_CONTESTED_LINK = built_in("shared temp", "a program outside might follow a link here. Make it in a folder")
_LINKED = "through a hard link its content could change unchecked. Rename a file onto it instead"
_REPLACING = "it would arrive unseen in a folder that was there when the run began. Copy it instead"


def _for_empty_folder(place: Place, verdict: Verdict) -> Verdict:
    """An empty folder starts nothing. But it may not take the name of a policy, or of a file of git's."""
    is_policy = verdict.is_project_setting and verdict.cause == "built-in"
    is_free = verdict.vetting and verdict.vetting.covers and not is_policy and b"/.git/" not in place.path
    return verdict._replace(action="allow", reason="an empty folder", vetting=None) if is_free else verdict


def _arriving(path: bytes, is_folder: bool, is_link: bool, files: FilePolicy) -> Verdict:
    """The verdict on a name in a moved folder, as far as it is a project's setting."""
    verdict = (is_link and files.refusal_beneath(path)) or changes.write_verdict(files, path, is_folder)
    return verdict if verdict.is_project_setting else verdict._replace(action="allow")


def _listing(top: Place, folder: bytes) -> Iterator[tuple[bytes, bool, bool]]:
    """Lists `folder`, which is `top` or lies beneath it."""
    with os.scandir(b"self/fd/%d/%s" % (top.descriptor, top.name + folder.removeprefix(top.path))) as entries:
        for entry in entries:
            yield entry.name, entry.is_dir(follow_symlinks=False), entry.is_symlink()


def _has_entries(folder: Place) -> bool:
    with contextlib.suppress(OSError):
        return any(_listing(folder, folder.path))
    return False


def _check_vacant(place: Place, is_folder: bool = False) -> None:
    if place.status:
        fail(errno.EEXIST)
    if place.slash and not is_folder:
        fail(errno.ENOENT)


class Names:
    """Decides on and performs mkdir, mknod, symlink, link, unlink and rename.

    As in the kernel, the error for a missing or occupied name comes before any refusal. So a program that
    only probes causes no denial in the log.
    """

    def __init__(
        self, resolver: PathResolver, enforcer: Enforcer, vetted: VettedFiles, links: HardLinks
    ) -> None:
        self._resolver = resolver
        self._enforcer = enforcer
        self._vetted = vetted
        self._links = links
        self._folders = enforcer.holding.folders

    def mkdir(self, call: TrappedCall, folder: int, address: int, mode: int) -> int:
        with self._resolver.entry(call, folder, call.string(address)) as place:
            _check_vacant(place, is_folder=True)
            verdict = self._enforcer.on_write(place, is_folder=True)
            if verdict == self._enforcer.policy.files.defaults["write"]:
                verdict = changes.new_folder_verdict(self._enforcer.policy.files, place.path)
            verdict = _for_empty_folder(place, verdict)
            self._enforcer.check(call, "write", place.path, verdict)
            os.umask(processes.umask_of(call.thread))
            self._vetted.takebacks.changing(call, place)
            self._enforcer.journal.adding(place)
            os.mkdir(place.name, mode & 0o7777, dir_fd=place.descriptor)
            self._enforcer.journal.made_folder(place)
            self._folders.add(self._enforcer.policy.files, place.path)
            return self._done(call, place, verdict)

    def mknod(self, call: TrappedCall, folder: int, address: int, mode: int, device: int) -> int:
        with self._resolver.entry(call, folder, call.string(address)) as place:
            verdict = self.check_new(call, place)
            os.umask(processes.umask_of(call.thread))
            libc.syscall("mknodat", place.descriptor, place.name, mode, device)
            self._enforcer.journal.made(place)
            return self._done(call, place, verdict)

    def symlink(self, call: TrappedCall, target_address: int, folder: int, address: int) -> int:
        target = call.string(target_address) or fail(errno.ENOENT)
        with self._resolver.entry(call, folder, call.string(address)) as place:
            _check_vacant(place)
            if held := self._held_link(place):
                self._vetted.land(call, place, held, Content(stat.S_IFLNK | 0o777, target))
                return 0
            verdict = self.check_new(call, place)
            self._check_link(call, place)
            policies = self._enforcer.spellings.policies_for(place.path)
            if not all(changes.leads_to_a_like_sibling(files, place.path, target) for files in policies):
                self._check_detour(call, place)
            self._vetted.takebacks.changing(call, place)
            os.symlink(target, place.name, dir_fd=place.descriptor)
            return self._done(call, place, verdict)

    def link(
        self, call: TrappedCall, old_folder: int, old_address: int, folder: int, address: int, flags: int
    ) -> int:
        """Judges and performs linkat(2). Both names must be writable, and the old one readable."""
        if flags & ~(AT_SYMLINK_FOLLOW | AT_EMPTY_PATH):
            fail(errno.EINVAL)
        old = call.string(old_address)
        with (
            self._resolver.descriptor(call, old_folder)
            if not old and flags & AT_EMPTY_PATH
            else self._resolver.locate(call, old_folder, old, bool(flags & AT_SYMLINK_FOLLOW))
        ) as source:
            source.existing()
            with self._resolver.entry(call, folder, call.string(address)) as place:
                _check_vacant(place)
                self._check_same_mount(source, place)
                if (verdict := self._enforcer.on_write(place)).vetting:
                    self._enforcer.record_refusal(call, "write", place.path, verdict._replace(reason=_LINKED))
                    fail(errno.EPERM)  # As where there are no hard links, so the program renames instead.
                verdict = self.check_new(call, place)
                # A second name opens the file to whatever that name allows.
                pinned = source.pin()
                self._enforcer.check(call, "write", source.path, self._enforcer.on_write(source))
                self._enforcer.check(call, "read", source.path, self._enforcer.on_read(source))
                if source.type == stat.S_IFLNK:
                    self._check_link(call, place)
                    self._check_detour(call, place)
                self._enforcer.journal.linking(call, source)
                libc.syscall("linkat", AT_FDCWD, pinned, place.descriptor, place.name, AT_SYMLINK_FOLLOW)
                self._links.linked(source, place.path)
                self._enforcer.journal.made(place)
                return self._done(call, place, verdict)

    def unlink(self, call: TrappedCall, folder: int, address: int, flags: int) -> int:
        if flags & ~AT_REMOVEDIR:
            fail(errno.EINVAL)
        with self._resolver.entry(call, folder, call.string(address)) as place:
            # Where the name is of the wrong type, the kernel has the exact error, and removes nothing.
            # The host could change that type, so the kernel is asked only about a name that may go.
            fitting = place.name not in _DOTS and (place.type == stat.S_IFDIR) == bool(flags)
            if place.status is None:
                fail(errno.ENOENT)
            if (
                not fitting
                and place.name not in _DOTS
                and self._enforcer.on_write(place, is_folder=bool(flags)).action != "allow"
            ):
                fail(errno.ENOTDIR if flags else errno.EISDIR)
            verdict = self._check_departure(call, place, is_removal=True) if fitting else None
            if verdict:
                self._vetted.takebacks.changing(call, place, is_vetted=bool(verdict.vetting))
            with self._enforcer.journal.replacing(call, place) if fitting else contextlib.nullcontext():
                libc.syscall("unlinkat", place.descriptor, place.entry, flags)
            self.forget(place.status)
            if flags:
                self._vacate(place.path)
            return self._done(call, place, verdict) if verdict else 0

    def rename(
        self, call: TrappedCall, old_folder: int, old_address: int, folder: int, address: int, flags: int
    ) -> int:
        """Judges both ends of renameat2(2) and performs it. What goes to a vetted name is checked."""
        if flags not in (0, _RENAME_NOREPLACE, _RENAME_EXCHANGE):
            fail(errno.EINVAL)
        with (
            self._resolver.entry(call, old_folder, call.string(old_address)) as source,
            self._resolver.entry(call, folder, call.string(address)) as place,
        ):
            self._check_same_mount(source, place)
            if source.name in _DOTS or place.name in _DOTS:
                fail(errno.EEXIST if source.name not in _DOTS and flags == _RENAME_NOREPLACE else errno.EBUSY)
            if source.status is None or (flags == _RENAME_EXCHANGE and place.status is None):
                fail(errno.ENOENT)
            if flags == _RENAME_NOREPLACE and place.status:
                fail(errno.EEXIST)
            departure, arrival = self._check_move(call, source, place)
            if flags == _RENAME_EXCHANGE:
                for verdict in (arrival, self._check_move(call, place, source)[1]):
                    if verdict.vetting:
                        self._enforcer.refuse(call, "write", place.path, verdict)
            if place.status is None and self._enforcer.hooks.is_contested(place.path):
                flags = _RENAME_NOREPLACE
            if arrival.vetting:
                self._vetted.land_file(call, source, place, arrival)
            else:
                with self._enforcer.journal.renaming(call, source, place, flags == _RENAME_EXCHANGE):
                    libc.syscall(
                        "renameat2", source.descriptor, source.entry, place.descriptor, place.entry, flags
                    )
                if place.status and not flags and place.path != source.path:
                    self.forget(place.status)
                if source.type == stat.S_IFDIR or place.type == stat.S_IFDIR:
                    self._note_move(source, place)
                for moved, arrived in ((source, place), (place, source)):
                    if moved.type == stat.S_IFDIR:
                        self._links.folder_moved(arrived.path)
            self._vetted.takebacks.renamed(call, source, place)
            self._done(call, source, departure)
            return self._done(call, place, arrival)

    def check_new(self, call: TrappedCall, place: Place) -> Verdict:
        _check_vacant(place)
        verdict = self._enforcer.on_write(place)
        self._enforcer.check(call, "write", place.path, verdict)
        self._enforcer.journal.adding(place)
        return verdict

    def _check_same_mount(self, source: Place, place: Place) -> None:
        """Raises EXDEV between mounts. Programs then copy instead, so this is no block to log."""
        layout = self._enforcer.layout
        above = os.path.dirname(source.path) if source.name else source.path
        if not source.path or layout.mount_of(above) != layout.mount_of(os.path.dirname(place.path)):
            fail(errno.EXDEV)

    def _vacate(self, path: bytes) -> None:
        self._folders.remove(self._enforcer.policy.files, os.path.dirname(path), [path])
        self._enforcer.holding.forget(path)

    def _note_move(self, source: Place, place: Place) -> None:
        """A folder of the user's stays theirs under its new name."""
        files, holding = self._enforcer.policy.files, self._enforcer.holding
        is_own = self._folders.exempting(files, source.path + b"/") or self._folders.is_foreign(
            files, source.path
        )
        folders = [it for it in ((source, place), (place, source)) if it[0].type == stat.S_IFDIR]
        arrived = [new.path + it for old, new in folders for it in holding.announced_beneath(old.path)]
        for old, _ in folders:
            self._vacate(old.path)
        # What the run has staged in a repository is checked at its new place.
        for git_folder in arrived:
            holding.announce(files, git_folder + b"/")
        if is_own:
            self._folders.add(files, place.path)

    def _held_link(self, place: Place) -> Verdict | None:
        """The rule that holds a symbolic link here: at a held name, or on the way to one."""
        files = self._enforcer.policy.files
        if self._folders.exempting(files, place.path):
            return None
        for is_folder in (False, True):
            verdict = self._enforcer.on_write(place, is_folder)
            if verdict.vetting and (verdict.vetting.covers or verdict.is_project_setting):
                return verdict
        if verdict.action != "allow" or files.refusal_beneath(place.path, is_exempt=True):
            return None
        return files.refusal_beneath(place.path)

    def _check_departure(self, call: TrappedCall, place: Place, is_removal: bool = False) -> Verdict:
        verdict = self._enforcer.on_write(place, is_folder=place.type == stat.S_IFDIR)
        if is_removal and place.type == stat.S_IFDIR:
            verdict = _for_empty_folder(place, verdict)
            # `git gc` tries to remove folders that are in use, and expects this error.
            is_unlisted = verdict.action == "deny" and verdict.cause == "unlisted"
            if is_unlisted and self._enforcer.on_read(place).action == "allow" and _has_entries(place):
                fail(errno.ENOTEMPTY)
        if verdict.vetting:
            self._vetted.check_removal(call, place, verdict)
            return verdict._replace(action="allow", reason="vetted")
        self._enforcer.check(call, "write", place.path, verdict)
        return verdict

    def _check_link(self, call: TrappedCall, place: Place) -> None:
        if self._enforcer.hooks.is_contested(place.path):
            self._enforcer.refuse(call, "write", place.path, _CONTESTED_LINK)
        # A file may have a temporary name among settings. A link there could pass for a folder of them.
        verdict = self._enforcer.policy.files.decide("write", place.path)
        if verdict.is_project_setting and not self._folders.exempting(
            self._enforcer.policy.files, place.path
        ):
            self._enforcer.refuse(call, "write", place.path, verdict)

    def _check_detour(self, call: TrappedCall, place: Place) -> None:
        """Refuses a symbolic link or a moved folder at a name on the way to a protected one."""
        for files in self._enforcer.spellings.policies_for(place.path):
            path = self._enforcer.holding.equivalent_of(files, place.path) or place.path
            if verdict := changes.detour_verdict(files, path, bool(self._folders.exempting(files, path))):
                self._enforcer.refuse(call, "write", place.path, verdict)

    def _check_arrivals(self, call: TrappedCall, source: Place, place: Place) -> None:
        """Refuses a folder that would bring settings to one of the user's, or a bare repository."""
        files, folders = self._enforcer.policy.files, self._folders
        if folders.is_foreign(files, place.path + b"/"):
            return
        is_replacing = place.status or folders.was_there(place.path)
        is_unchecked = folders.is_foreign(files, source.path + b"/")
        waiting = [b""] if is_replacing or is_unchecked else []
        while waiting:
            inner = waiting.pop()
            for name, is_folder, is_link in _listing(source, source.path + inner):
                path = b"%s%s/%s" % (place.path, inner, name)
                if is_unchecked and name.upper() == b"HEAD" and has_git_names(source.path + inner):
                    self._enforcer.refuse(call, "write", path, NEW_HEAD)
                is_repository = is_unchecked and is_folder and name.lower() == b".git"
                if is_repository and not self._enforcer.holding.disown(source.path + inner + b"/" + name):
                    self._enforcer.refuse(call, "write", path, UNANNOUNCED)
                if is_replacing and not folders.exempting(files, path):
                    verdict = self._enforcer.spellings.judge(
                        path, partial(_arriving, path, is_folder, is_link)
                    )
                    data = data_at(source.path + inner + b"/" + name) if verdict.vetting else None
                    if verdict.action != "allow" and not is_plain_package(files, path, verdict.vetting, data):
                        self._enforcer.refuse(call, "write", path, verdict._replace(reason=_REPLACING))
                if is_folder and name != b".git" and name not in projects.DEPENDENCIES:
                    waiting.append(inner + b"/" + name)

    def _check_move(self, call: TrappedCall, source: Place, place: Place) -> tuple[Verdict, Verdict]:
        """The verdicts on leaving `source` and on arriving at `place`, if neither refuses the move."""
        enforcer, is_folder = self._enforcer, source.type == stat.S_IFDIR
        departure = self._check_departure(call, source)
        enforcer.check(call, "read", source.path, enforcer.on_read(source))
        arrival = enforcer.on_write(place, is_folder)
        if not arrival.vetting:
            enforcer.check(call, "write", place.path, arrival)
        if source.type == stat.S_IFLNK:
            self._check_link(call, place)
        if is_folder or source.type == stat.S_IFLNK:
            self._check_detour(call, place)
        if is_folder:
            self._check_detour(call, source)
            if refusal := enforcer.hooks.refuse_move(source.path):
                enforcer.refuse(call, "write", *refusal)
            if enforcer.hooks.is_anchored(source.path):
                fail(errno.EXDEV)
            self._check_arrivals(call, source, place)
            listing = partial(_listing, source)
            for files in enforcer.spellings.policies_for(place.path):
                if found := changes.moved_contents(files, source.path, place.path, listing):
                    enforcer.refuse(call, "read" if found[0] == "read" else "write", found[1], found[2])
        return departure, arrival

    def forget(self, removed: os.stat_result) -> None:
        """Called when a name has gone, since the inode number may now be given to another file."""
        self._vetted.unlinked(removed)

    def _done(self, call: TrappedCall, place: Place, verdict: Verdict) -> int:
        self._enforcer.note(call, "write", place.path, verdict)
        return 0
