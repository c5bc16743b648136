"""Takes back a journal's changes, and writes a journal of that, so that the undo can be undone.

Each step replaces one name at once, so it can be stopped anywhere and run again. A kept file goes back by a
hard link wherever it can, which takes no space and preserves its holes, attributes and times.
"""

import collections
import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fsguard import journal
from fsguard.copying import copy_file
from fsguard.journal import Writer, closing
from pinfold.undo import git, looking
from pinfold.undo.entries import Change, FileState
from pinfold.undo.journals import Journal
from pinfold.undo.looking import looks_alike
from pinfold.undo.restore import DRAFT_PREFIX, must_go
from pinfold.undo.sealing import LATER

CONFLICT = "it has changed since the run. `--force` undoes that too"
UNKEPT = "its old content was not kept"
ONLY_COPY = "it was moved here and changed, and is all that is left of the old file"
OCCUPIED = "it has files that are left out, or not the run's"
# What the gate, in its user namespace, sees for every other user and group.
_OVERFLOW_ID = 65534


class UndoPlan(NamedTuple):
    """The `steps` of an undo, each with what is at its path now, and why each other path is `left`."""

    steps: list[Change]
    left: dict[str, str]


def _is_back(change: Change, present: FileState | None) -> bool:
    _, then, after = change
    if then and present and looks_alike(then, after):  # The run kept its size and time.
        return looks_alike(then, present) and present[:5] != (after and after[:5])
    return looks_alike(then, present)


def _is_as_left(change: Change, present: FileState | None) -> bool:
    """Whether the path is as the run left it, or as an undo that was killed halfway did."""
    _, then, after = change
    if after and stat.S_ISSOCK(after.mode) and not present:
        return True  # Its server has removed it, or an undo could not put it back.
    if after and after.stamp == LATER:
        return False
    if present and present.is_folder and any(side and side.is_folder for side in (then, after)):
        return not (then and after and after.is_folder) or present.mode == after.mode
    return looks_alike(after, present) or (not present and must_go(change))


def plan(changes: Sequence[Change], contents: "Contents", force: bool) -> UndoPlan:
    present, result = looking.records_at([change.path for change in changes]), UndoPlan([], {})
    for change in changes:
        if change.path not in present:
            result.left[change.path] = "it cannot be reached"
        elif _is_back(change, now := looking.state_of(present[change.path])):
            continue
        elif force or _is_as_left(change, now) or contents.is_rewritten(change, now):
            result.steps.append(change._replace(now=now))
        elif not contents.is_restored(change, now):
            result.left[change.path] = CONFLICT
    return result


class Contents:
    """Finds a journal's old files: in it, where its run moved them, or in the `others`."""

    def __init__(self, it: Journal, others: Sequence[Journal]) -> None:
        self.journal = it
        # One that began earlier may have ended later.
        self.others = [other for other in reversed(others) if other.folder != it.folder]

    def stored(self, change: Change) -> str | None:
        """The path of the change's old content, if a journal has it."""
        then = change.then
        assert then
        if same := next(filter(None, (it.file_of(then) for it in (self.journal, *self.others))), None):
            return same
        return self._kept_later(self.journal.outcome.sources.get(then.content, ""), then) or self._kept_later(
            change.path, then
        )

    def is_rewritten(self, change: Change, present: FileState | None) -> bool:
        """Whether the path has the very bytes that the run left, whoever has written them since."""
        digest = self.journal.outcome.digests.get(change.path)
        return bool(digest and present and looking.digest_of(change.path, present) == digest)

    def is_restored(self, change: Change, present: FileState | None) -> bool:
        """Whether somebody has put the old bytes back, as by `git checkout`."""
        then = change.then
        is_alike = (
            then and present and then.is_file and (then.mode, then.size) == (present.mode, present.size)
        )
        return bool(is_alike and looking.is_same_data(self.stored(change) or "", change.path))

    def find_new(self, change: Change) -> str | None:
        """A path at which the content that the run left can be read."""
        assert change.now
        record = looking.records_at([change.path]).get(change.path)
        now = looking.state_of(record) if record else None
        is_there = now and (
            now.content == change.now.content
            or has_data_of(change.now, now)
            or self.is_rewritten(change, now)
        )
        return change.path if is_there else self._kept_later(change.path, change.now)

    def _kept_later(self, path: str, wanted: FileState) -> str | None:
        for other in self.others:
            kept = other.by_path[path].then if path in other.by_path else None
            if kept and has_data_of(wanted, kept) and (file := other.file_of(kept)):
                return file
        return None

    def find(self, change: Change) -> str | None:
        """A path at which the change's old content can be read."""
        assert change.then
        if stored := self.stored(change):
            return stored
        if source := self.journal.outcome.sources.get(change.then.content):
            record = looking.records_at([source]).get(source)
            return source if record and has_data_of(change.then, looking.state_of(record)) else None
        return None


def has_data_of(then: FileState, other: FileState | None) -> bool:
    return bool(other and other.is_file and (other.size, other.stamp) == (then.size, then.stamp))


def _inode_of(file: FileState | None) -> str:
    assert file
    return file.content.split("_")[1]


def _minding_git(found: UndoPlan, contents: Contents) -> UndoPlan:
    """Amends a plan for repositories that git has used since the run, so that the undo breaks none."""
    it, steps, left = contents.journal, list(found.steps), dict(found.left)

    def is_the_runs(path: str, stamp: str) -> bool:
        if path in it.by_path:
            return path not in left
        return any(each.outcome.rewritten.get(path) == stamp for each in (it, *contents.others))

    folders = collections.Counter(git.folder_of(path) for path in it.by_path if ".git" in path)
    used = {folder for folder in folders if folder and git.is_used(folder, it.about.time, is_the_runs)}
    for path in [path for path in left if git.is_index(path) and left[path] is CONFLICT]:
        (_, then, after), folder = it.by_path[path], git.folder_of(path)
        old, new = (it.file_of(side) if side else None for side in (then, after))
        # The run's own version is unknown if git has been used outside meanwhile.
        is_known = after and (after.stamp != LATER or (folder not in used and folders[folder] > 1))
        if old and git.stages_the_same(old, path):
            del left[path]
        elif is_known and new and git.stages_the_same(new, path):
            del left[path]
            steps.append(Change(path, then, looking.state_of(looking.records_at([path])[path])))
        else:
            used.add(folder)
    needed = git.needed(steps, used)
    steps = sorted((step for step in steps if step.path not in needed), key=lambda step: step.path.split("/"))
    return UndoPlan(steps, left | dict.fromkeys(needed.values(), git.IN_USE))


def without_unkept(found: UndoPlan, contents: Contents, force: bool) -> UndoPlan:
    """Leaves out what cannot be put back, and what a repository still needs.

    With `force`, a file that the run moved and that has changed since goes back as it is.
    """
    found = _minding_git(found, contents)
    present = {step.path: step.now for step in found.steps}
    sources = contents.journal.outcome.sources
    for step in found.steps:
        if step.then and step.then.is_file and not contents.find(step):
            moved = present.get(sources.get(step.then.content, ""))
            if not (force and moved and moved.is_file):
                found.left[step.path] = CONFLICT if step.then.content in sources else UNKEPT
    unkept = {_inode_of(step.then) for step in found.steps if found.left.get(step.path) is UNKEPT}
    for step in found.steps:
        if step.now and step.now.is_file and _inode_of(step.now) in unkept:
            found.left.setdefault(step.path, ONLY_COPY)
    return UndoPlan([step for step in found.steps if step.path not in found.left], found.left)


class Reverter:
    """Carries out an undo's steps, and collects the `failures` by path. `folder` is that of `writer`."""

    def __init__(self, contents: Contents, writer: Writer, folder: str, workspace: str) -> None:
        self.failures: dict[str, str] = {}
        self._contents, self._writer, self._folder = contents, writer, folder
        self._workspace = workspace
        self._draft_name = f"{DRAFT_PREFIX}{contents.journal.about.time * 1e6:.0f}"
        # By path, the kept file of what this undo has taken away.
        self._taken: dict[str, str] = {}
        # How many of the journal's paths have yet to get each content back. Hard links share one.
        self._awaiting = collections.Counter(
            it.then.content for it in contents.journal.outcome.changes if it.then
        )
        self._staying: set[str] = set()
        # Kept files that are back in use, and so must leave their journal.
        self._returned: dict[str, str] = {}
        self._restored: dict[str, str] = {}
        self._present: Mapping[str, FileState | None] = {}

    def apply(self, steps: Sequence[Change]) -> None:
        self._present = {step.path: step.now for step in steps}
        changes = self._contents.journal.outcome.changes
        self._staying = {it.then.content for it in changes if it.then and it.path not in self._present}
        upward = steps[::-1]
        self._restored = self._find_other_names(steps)
        try:
            self._each(self._remove, [step for step in upward if must_go(step)])
            self._each(self._create, [step for step in steps if step.then])
            if self._carry_back():
                occupied = [step for step in upward if self.failures.get(step.path) is OCCUPIED]
                self.failures = {path: it for path, it in self.failures.items() if it is not OCCUPIED}
                self._each(self._remove, occupied)
            self._each(self._set_mode, [step for step in upward if step.then and step.then.is_folder])
        finally:
            for file in self._returned.values():
                os.unlink(file)

    def _find_other_names(self, steps: Sequence[Change]) -> dict[str, str]:
        """By content, another name of an old file: one that the run left alone, or that is back already."""
        it, others = self._contents.journal, {}
        linked = set(it.outcome.linked)
        wanted = {_inode_of(step.then): step for step in steps if step.then and step.then.content in linked}
        if not wanted:
            return {}
        names = itertools.chain(
            ((path, str(inode)) for path, inode in looking.files_beneath(self._workspace)),
            ((path, _inode_of(then)) for path, then, _ in it.outcome.changes if then and then.is_file),
        )
        for path, inode in names:
            if (step := wanted.get(inode)) and step.then and path not in self._present:
                record = looking.records_at([path]).get(path)
                is_alike = record and looks_alike(step.then, looking.state_of(record))
                if is_alike and looking.is_same_data(self._contents.find(step) or "", path):
                    others[step.then.content] = path
        return others

    def _carry_back(self) -> bool:
        """Moves the rebuilt folders back with those that contained them. True if there are any."""
        carried = self._contents.journal.outcome.carried
        for old, new in carried.items():
            (above, name), (present, present_name) = os.path.split(old), os.path.split(new)
            if above in self._present and not os.path.lexists(old):
                rights = stat.S_IWUSR | stat.S_IXUSR
                with (
                    contextlib.suppress(OSError),
                    looking.entered(above, rights) as folder,
                    looking.entered(present, rights) as source,
                ):
                    status = os.lstat(present_name, dir_fd=source)
                    if stat.S_ISDIR(status.st_mode):
                        self._writer.write(journal.record_of(journal.CARRIED, os.fsencode(new), status))
                        os.rename(present_name, name, src_dir_fd=source, dst_dir_fd=folder)
        return bool(carried)

    def _each(self, act: Callable[[int, str, Change], None], steps: Iterable[Change]) -> None:
        for above, siblings in itertools.groupby(steps, lambda step: os.path.dirname(step.path)):
            waiting = [step for step in siblings if step.path not in self.failures]
            try:
                with looking.entered(above, stat.S_IWUSR | stat.S_IXUSR) as folder:
                    for step in waiting:
                        try:
                            act(folder, os.path.basename(step.path), step)
                        except OSError as error:
                            is_full = error.errno == errno.ENOTEMPTY and not step.then
                            self.failures[step.path] = OCCUPIED if is_full else error.strerror or UNKEPT
            except OSError as error:
                self.failures |= {step.path: error.strerror or str(error) for step in waiting}

    def _displace(self, folder: int, name: str, step: Change, act: Callable[[], None]) -> None:
        """Keeps what has the name, while `act` removes or replaces it."""
        present = looking.state_of(looking.record_in(folder, name))
        if not present:
            self._writer.note(os.fsencode(step.path), None)
            act()
            return
        if not (looks_alike(present, step.now) or (present.is_folder and step.now and step.now.is_folder)):
            raise OSError(errno.EBUSY, "it changed during the undo")
        with closing(looking.pin(folder, name)) as pinned:
            self._writer.note(os.fsencode(step.path), pinned)
            with self._writer.removing(pinned):
                act()
        if present.is_file:
            self._taken[step.path] = f"{self._folder}/{present.content}"

    def _remove(self, folder: int, name: str, step: Change) -> None:
        remove = os.rmdir if step.now and step.now.is_folder else os.unlink
        with contextlib.suppress(FileNotFoundError):
            self._displace(folder, name, step, lambda: remove(name, dir_fd=folder))

    def _create(self, folder: int, name: str, step: Change) -> None:
        """Puts back what was at a path. All but a folder is made as a draft, and renamed into place."""
        _, then, now = step
        assert then
        if then.is_folder:
            if not (now and now.is_folder):
                self._displace(folder, name, step, lambda: os.mkdir(name, 0o700, dir_fd=folder))
            return
        is_unmoved = self._contents.journal.outcome.sources.get(then.content) == step.path
        if is_unmoved and has_data_of(then, now) and os.lstat(name, dir_fd=folder).st_nlink == 1:
            self._set_mode(folder, name, step)
            return
        draft = self._draft_name
        # An undo that was killed may have left one.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)
        try:
            linked = self._draft(folder, draft, step)
            self._displace(
                folder, name, step, lambda: os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            )
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(draft, dir_fd=folder)
            raise
        if then.is_file:
            self._restored[then.content] = step.path
            self._awaiting[then.content] -= 1
        if linked:
            self._returned[then.content] = linked
        if then.content in self._returned and not self._awaiting[then.content]:
            os.unlink(self._returned.pop(then.content))

    def _draft(self, folder: int, draft: str, step: Change) -> str | None:
        """Makes the old file under this name. Gives the kept file that it is a link to, if any."""
        then, linked = step.then, None
        assert then
        if then.is_link:
            os.symlink(then.content, draft, dir_fd=folder)
            return None
        if then.is_file:
            linked = self._draft_file(folder, draft, step, then.content)
        else:
            os.mknod(draft, stat.S_IFMT(then.mode) | 0o600, dir_fd=folder)
        with closing(looking.pin(folder, draft)) as pinned:
            _set_owner_and_mode(pinned, then)
        return linked

    def _draft_file(self, folder: int, draft: str, step: Change, content: str) -> str | None:
        if content in self._restored:  # The two were hard links of each other.
            with contextlib.suppress(OSError), looking.reading(self._restored[content]) as other:
                os.link(looking.link_to(other), draft, dst_dir_fd=folder, follow_symlinks=True)
                return None
        source = self._source(step)
        # A file may leave the run's journal, and this undo's if it is the very one that was taken away.
        is_own = os.path.dirname(source) == self._contents.journal.folder and content not in self._staying
        name = journal.record_of(journal.WAS, b"", os.lstat(source)).content
        if is_own or source == f"{self._folder}/{name}":
            with contextlib.suppress(OSError):
                os.link(source, draft, dst_dir_fd=folder, follow_symlinks=False)
                return source
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with looking.reading(source) as old, closing(os.open(draft, flags, 0o600, dir_fd=folder)) as new:
            copy_file(old, new)
        return None

    def _source(self, step: Change) -> str:
        assert step.then
        moved_to = self._contents.journal.outcome.sources.get(step.then.content, "")
        taken = self._taken.get(moved_to)
        if taken and has_data_of(step.then, self._present[moved_to]):
            return taken
        if source := self._contents.stored(step) or taken or self._contents.find(step):
            return source
        raise OSError(errno.ENOENT, UNKEPT)

    def _set_mode(self, folder: int, name: str, step: Change) -> None:
        assert step.then
        with closing(looking.pin(folder, name)) as pinned:
            if stat.S_IFMT(os.fstat(pinned).st_mode) != stat.S_IFMT(step.then.mode):
                raise OSError(errno.EBUSY, "it changed during the undo")
            self._writer.note(os.fsencode(step.path), pinned)
            _set_owner_and_mode(pinned, step.then)


def _set_owner_and_mode(pinned: int, state: FileState) -> None:
    link, mode, status = looking.link_to(pinned), stat.S_IMODE(state.mode), os.fstat(pinned)
    if stat.S_ISLNK(status.st_mode):
        raise OSError(errno.EBUSY, "it changed during the undo")
    with contextlib.suppress(OSError):
        if (status.st_uid, status.st_gid) != (state.uid, state.gid):
            os.chown(link, *(-1 if it == _OVERFLOW_ID else it for it in (state.uid, state.gid)))
            status = os.fstat(pinned)
    if (status.st_uid, status.st_gid) != (state.uid, state.gid) and not state.is_folder:
        mode &= ~(stat.S_ISUID | stat.S_ISGID)  # They would now stand for somebody else.
    os.chmod(link, mode)


def revert(
    contents: Contents, steps: Sequence[Change], folder: str, began: int, workspace: str
) -> dict[str, str]:
    """Writes the undo's journal in this new folder. Gives the cause for each path that was not put back."""
    os.mkdir(folder, 0o700)
    with closing(os.open(folder, os.O_PATH)) as pinned:
        writer = journal.Writer(pinned, b"%d undo %d" % (began, contents.journal.number))
        with closing(writer.log):
            reverter = Reverter(contents, writer, folder, workspace)
            reverter.apply(steps)
    return reverter.failures
