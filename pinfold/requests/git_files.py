"""Writes for git what Seatbelt keeps read-only, once it has passed Linux's vetting of held changes.

Every name is reached from the root without following a link, and nothing is run. A git folder is filled only
if it was made here, since one that the tree has moved into place could hold anything.
"""

import contextlib
import os
import stat
from typing import NoReturn

from fsguard.events import Content
from fsguard.macos.seatbelt.spelling import respell
from fsguard.rules import changes
from fsguard.rules.paths import FilePolicy
from fsguard.rules.verdict import Verdict, Vetting
from fsguard.rules.vetting import check
from pinfold.escape import printable
from pinfold.held.store import LARGEST, present
from pinfold.hostile import entered
from pinfold.log.record import Record
from pinfold.requests.call import Call, RefusedError
from pinfold.requests.messages import GitChange, GitHook, GitLook

LARGEST_CONFIG, _LONGEST_LISTING = 1 << 20, 16 << 20
_CHANGED = "git's config has changed meanwhile, so this change was not saved"
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# Where a new config waits, in a git folder. The tree could write to git's own `config.lock`.
_STAGES = ((b"", b".git"), (b"/hooks", b"pinfold-config"))


def checked(text: str) -> bytes:
    """Raises ValueError unless rules can judge the path. Under /.vol and /dev, a file has other names."""
    path = respell(os.fsencode(text))
    if path != os.path.normpath(b"/" + path.lstrip(b"/")) or path.lower().startswith((b"/.", b"/dev/")):
        raise ValueError("it takes a plain, absolute path")
    return path


def is_vetted_as(files: FilePolicy, path: bytes, form: str) -> bool:
    is_readable = files.decide("read", path).action == "allow"
    return is_readable and files.decide("write", path).vetting == Vetting(form)


def _create(folder: int, name: bytes, content: bytes) -> None:
    with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder), "wb") as file:
        file.write(content)


def _held(path: str, reason: str) -> RefusedError:
    return RefusedError(f"{path} was not changed, and is held for `pinfold review`: {reason}")


class _Change:
    """The changes that git's shim may ask for.

    Each method vets all that it will write, and then writes it.
    """

    def __init__(self, call: Call, files: FilePolicy) -> None:
        self._call, self._files = call, files

    def config(self, folder: bytes) -> None:
        old, _, new = self._call.read_all(2 * LARGEST_CONFIG).partition(b"\0")
        stages = (
            it for it in _STAGES if self._files.decide("write", folder + b"/".join(it)).action == "deny"
        )
        if not (stage := next(stages, None)):
            raise ValueError("that git folder has no protected name for a draft")
        path, holding = os.fsdecode(folder + b"/config"), self._call.context.holding
        reason = self._refusal(folder + b"/config", "git-config", old, new, path in holding.made)
        if not (found := present(path)) or found.data != old:
            raise ValueError(_CHANGED)
        verdict = self._files.decide("write", folder + b"/config")
        verdict, wanted = verdict._replace(reason=reason or verdict.reason), found._replace(data=new)
        if not holding.allows_config(path, verdict, found, wanted, harmless=reason is None):
            raise _held(path, reason or "it would change where a push goes")
        with entered(folder) as here, entered(folder + stage[0]) as there, contextlib.ExitStack() as cleanup:
            _create(here, b"config.lock", b"")
            cleanup.callback(os.unlink, b"config.lock", dir_fd=here)
            with open(
                os.open(b"config", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=here), "rb"
            ) as file:
                mode = os.fstat(file.fileno()).st_mode
                if not stat.S_ISREG(mode) or file.read(len(old) + 1) != old:
                    raise ValueError(_CHANGED)
            try:
                _create(there, stage[1], new)
                os.chmod(stage[1], stat.S_IMODE(mode), dir_fd=there)
                os.rename(stage[1], b"config", src_dir_fd=there, dst_dir_fd=here)
            except OSError:
                os.unlink(stage[1], dir_fd=there)
                raise
        holding.note_config(path, found, wanted)

    def hook(self, path: bytes) -> bool:
        """False for a path that the tree may write itself."""
        files, data = self._call.context.settings.guard.files, self._call.read_all(LARGEST)
        if (verdict := files.decide("write", path)).action == "allow":
            return False
        is_readable = self._files.decide("read", path).action == "allow"
        if not (is_readable and verdict.vetting and verdict.vetting.format in ("held", "git-hook")):
            self._refuse(path, verdict, verdict.reason or "it is not writable")
        if (reason := check.refusal(verdict.vetting, path, None, data, files, lambda it: it)) is not None:
            self._refuse(path, verdict, reason or verdict.reason)
        self._call.context.holding.write(os.fsdecode(path), None, Content(stat.S_IFREG | 0o755, data))
        return True

    def init(self, folder: bytes) -> None:
        checkout, name = os.path.split(folder)
        if name != b".git":
            raise ValueError("a new repository is a folder called .git")
        self._may_make(checkout, folder)
        self._vet(folder + b"/config", "git-config", None, new := self._call.read_all(LARGEST_CONFIG))
        with entered(checkout) as above:
            os.mkdir(name, dir_fd=above)
            here = os.open(name, _FOLDER, dir_fd=above)
        try:
            _create(here, b"config", new)
            made = Content(os.lstat(b"config", dir_fd=here).st_mode, new)
            self._call.context.holding.note_config(os.fsdecode(folder + b"/config"), None, made)
            for pinned in (b"hooks", b"info"):
                os.mkdir(pinned, dir_fd=here)
        finally:
            os.close(here)

    def worktree(self, folder: bytes, checkout: bytes) -> None:
        worktrees, name = os.path.split(folder)
        common = worktrees.removesuffix(b"/worktrees")
        # Deeper down, the repository that `commondir` names could be one that the tree has planted.
        if not worktrees.endswith(b"/.git/worktrees") or b"/.git/" in common.lower():
            raise ValueError("a worktree's folder lies in .git/worktrees")
        self._vet(common + b"/config", "git-config", b"", b"")
        self._may_make(checkout, worktrees, folder)
        self._vet(folder + b"/commondir", "git-commondir", None, b"../..\n")
        self._vet(checkout + b"/.git", "git-link", None, link := b"gitdir: %s\n" % folder)
        with entered(common) as above, contextlib.suppress(FileExistsError):
            os.mkdir(b"worktrees", dir_fd=above)
        with entered(worktrees) as above:
            os.mkdir(name, dir_fd=above)
        with entered(folder) as here, entered(checkout) as there:
            _create(here, b"commondir", b"../..\n")
            _create(there, b".git", link)

    def _may_make(self, *folders: bytes) -> None:
        for folder in folders:
            if (verdict := changes.write_verdict(self._files, folder, is_folder=True)).action != "allow":
                self._refuse(folder, verdict, verdict.reason)

    def _vet(self, path: bytes, form: str, old: bytes | None, new: bytes) -> None:
        if (reason := self._refusal(path, form, old, new, old is None)) is not None:
            verdict = self._files.decide("write", path)
            self._refuse(path, verdict, reason or verdict.reason)

    def _refusal(self, path: bytes, form: str, old: bytes | None, new: bytes, is_made: bool) -> str | None:
        verdict = self._files.decide("write", path)
        if not is_vetted_as(self._files, path, form):
            self._refuse(path, verdict, verdict.reason or "it is not a vetted file of git's")
        # No link is followed on the way to a file, so each path is its own real one.
        return check.refusal(Vetting(form), path, old, new, self._files, lambda it: it, is_made)

    def _refuse(self, path: bytes, verdict: Verdict, reason: str) -> NoReturn:
        target = os.fsdecode(path)
        record = Record("write", target, "deny", verdict.rule, verdict.source, reason, operation="git")
        self._call.settle(record._replace(cause=verdict.cause))
        raise RefusedError(f"{target} was not written, by `{verdict.rule}` ({verdict.source}): {reason}")


def _look(call: Call, request: GitLook) -> int:
    """1 if a file was changed."""
    checked(request.checkout)
    written, behind, problem = call.context.holding.follow(request.checkout, request.writer)
    for path in written:
        call.complain(f"{path} is protected from git, so pinfold has changed it instead")
    answer = (printable(problem), str(len(behind)), *behind, *call.parents_arguments())
    call.write(b"".join(os.fsencode(it) + b"\0" for it in answer))
    return int(bool(written))


def serve(call: Call, request: GitChange | GitHook | GitLook) -> int | None:
    if not call.context.has_shims:
        raise ValueError("in this run, git writes its own files")
    if isinstance(request, GitLook):
        return _look(call, request)
    files = call.context.seatbelt_files
    if isinstance(request, GitHook):
        if not _Change(call, files).hook(checked(request.path)):
            return None
        call.settle(Record("write", request.path, "allow", "vetted", "built-in", operation="git"))
        return 0
    change, folder = _Change(call, files), checked(request.folder)
    if request.kind == "ask":
        return 0 if is_vetted_as(files, folder + b"/config", "git-config") else None
    if request.kind == "protected":
        names = set(call.read_all(_LONGEST_LISTING).split(b"\0")) - {b""}
        call.write(b"\0".join(it for it in names if call.context.is_protected(folder + b"/" + it)))
        return 0
    if request.kind == "worktree":
        change.worktree(folder, checked(request.checkout))
    else:
        change.init(folder) if request.kind == "init" else change.config(folder)
    target = os.fsdecode(folder + b"/config" * (request.kind == "config"))
    call.settle(Record("write", target, "allow", "vetted", "built-in", operation="git"))
    return 0
