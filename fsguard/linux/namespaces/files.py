"""The gate's file hooks on the wall with namespaces: what it must know of the mounts to judge a path."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Callable, Sequence

from fsguard.channel import Channel
from fsguard.linux.gate.call import Outcome, TrappedCall
from fsguard.linux.gate.handlers import Handler
from fsguard.linux.gate.hooks import FileHooks, stale
from fsguard.linux.kernel import libc
from fsguard.linux.layout import WIRES, Layout, folders_above, in_view
from fsguard.linux.messages import SetCovers, Widening
from fsguard.linux.namespaces.mounter import LooseChange, Mounted
from fsguard.linux.namespaces.tripwires import CLOSED
from fsguard.rules import globs
from fsguard.rules.paths import PRIVATE, FilePolicy, Position
from fsguard.rules.policy import COVERED, DOTENV_MARKS, Cover, Policy, drafted, may_be_dotenv, refuse_storing
from fsguard.rules.verdict import Verdict
from fsguard.wall import WallError

_MAKING = ("mkdir", "mkdirat", "mknod", "mknodat", "creat")
_RENAMING = ("rename", "renameat", "renameat2", "unlink", "unlinkat", "rmdir")
_FLAGS_ARGUMENT = {"open": 1, "openat": 2}
# A file that changes within this time after the tree has opened or renamed it counts as the tree's.
_OWN_WRITE_NANOSECONDS = 2 * 10**9
_MOST_OWN_FILES = 1024


class _MountedFilePolicy(FilePolicy):
    """The path rules for the tree's view, in which the private home lies at the real one's path."""

    def __init__(self, files: FilePolicy, layout: Layout) -> None:
        # The same compiled rules, which would take a millisecond or more to compile again.
        vars(self).update(vars(files))
        self._layout = layout
        self._ways = frozenset([b"/", *layout.ways()])
        self._home = next((it.path for it in layout.mounts if it.kind == "home"), None)

    def stored_at(self, path: bytes) -> bytes:
        """The host's path for the file that the tree finds at this one."""
        if not self._home or not (path == self._home or path.startswith(self._home + b"/.")):
            return path
        is_private = self._layout.mount_of(path).kind == "home"
        return self._layout.home + path[len(self._home) :] if is_private else path

    def locate(self, path: bytes) -> Position:
        position = super().locate(self.stored_at(path))
        if path in self._ways and position.verdicts["read"] == self.defaults["read"]:
            return position._replace(verdicts=position.verdicts | {"read": PRIVATE})
        return position


class MountedFiles(FileHooks):
    """The file hooks of the wall with namespaces.

    `host` is the root of the host's own view, which the gate opened before it left for its namespaces.
    Nothing that is opened through it reaches the tree, but for a regular file that the tree may write.
    """

    def __init__(self, policy: Policy, layout: Layout, host: int, mounter: Channel) -> None:
        self._layout, self._host, self._mounter = layout, host, mounter
        self._home = policy.home
        self._covers = in_view(policy.covers, policy.files, layout)
        self._ever_covered = {cover.path for cover in self._covers}
        self._written: dict[bytes, int] = {}
        self._touched: set[bytes] = set()

    def adapt(self, policy: Policy) -> Policy:
        self._files = _MountedFilePolicy(policy.files, self._layout)
        self._show(policy.covers)
        return policy._replace(files=self._files)

    def take(self, message: object) -> Layout | None:
        if isinstance(message, SetCovers):
            marks = self.special_marks
            self._show(message.covers, always=True)
            return self._layout if marks != self.special_marks else None  # The C core must learn of them.
        if isinstance(message, Widening):
            self._ask(message)
            self._layout = message.layout
            return self._layout
        return None

    def refuse_write(self, path: bytes, status: os.stat_result | None) -> Verdict | None:
        # The mounter covers each new draft of a covered file, whoever has made it.
        names = (path if status else None, drafted(path))
        if any(cover.path in names for cover in self._covers):
            return COVERED
        if may_be_dotenv(path) and path not in self._ever_covered:
            if len(self._written) > _MOST_OWN_FILES:
                self._written.clear()
            self._written[path] = time.time_ns() + _OWN_WRITE_NANOSECONDS
        return refuse_storing(self._covers, path)

    def redirect(self, call: TrappedCall, path: bytes) -> bytes:
        self.check_link(path)
        return path

    def check_link(self, path: bytes) -> None:
        """A tripwire is refused under its own name, as the closed file that it stands for would be."""
        for top in (CLOSED, WIRES):
            if path.startswith(top + b"/"):
                libc.fail(errno.EACCES, os.path.normpath(path.removeprefix(top)))

    def refuse_move(self, path: bytes) -> tuple[bytes, Verdict] | None:
        """The cover would move along, but the next launch might not look for the file in its new place."""
        carried = (it for it in self._covers if globs.within(it.path, path) and not it.is_gone)
        return next(((it.path, COVERED) for it in carried), None)

    def folder_for(self, call: TrappedCall, path: bytes) -> int | None:
        if path not in self._layout.loose:
            return None
        index = _FLAGS_ARGUMENT.get(call.name)
        makes = call.name in _MAKING or (index is not None and call.arguments[index] & os.O_CREAT)
        if not makes and call.name not in _RENAMING:
            return None
        self._touched.add(path)
        is_allowed = self._files.decide("write", path).action == "allow"
        return self._hosts_folder(os.path.dirname(path), make=bool(makes) and is_allowed)

    def is_anchored(self, path: bytes) -> bool:
        """A folder of the private home stays where it is if the real home has one of its name.

        Another run may have mounted something beneath it, which a move would carry away from its rules.
        """
        stored = self._files.stored_at(path)
        if not self._home or not globs.within(stored, self._home.folder):
            return False
        status = self._hosts_status(self._home.real + stored[len(self._home.folder) :])
        return status is not None and stat.S_ISDIR(status.st_mode)

    def unseen_refusals(self, words: Sequence[bytes], folder: Callable[[], bytes]) -> list[bytes]:
        if self._layout.reads != "unwatched":
            return []
        paths = (
            it if it[:1] == b"/" else folder() + b"/" + it for it in words if it.startswith((b"/", b"../"))
        )
        return [
            path
            for path in dict.fromkeys(self._followed(os.path.normpath(it)) for it in paths)
            if self._files.decide("read", path).action == "deny" and self._is_withheld(path)
        ]

    def _followed(self, path: bytes) -> bytes:
        """The name that the rules know, where the way is one of the layout's links, as to a linked home."""
        for link in self._layout.links:
            if path.startswith(link.path + b"/"):
                target = os.path.join(os.path.dirname(link.path), link.target)
                return os.path.normpath(target + path.removeprefix(link.path))
        return path

    def uncovered(self) -> list[bytes]:
        return stale(self._covers, self._host)

    def renewing(self, handler: Handler) -> Handler:
        """The handler, followed by a renewal of each loose mount whose file it may have changed."""

        def handle(call: TrappedCall, arguments: list[int]) -> Outcome:
            try:
                return handler(call, arguments)
            finally:
                while self._touched:
                    self._renew(self._touched.pop())

        return handle

    def _renew(self, path: bytes) -> None:
        real = self._hosts_status(path)
        with contextlib.suppress(OSError):
            if real and os.path.samestat(real, os.lstat(path)):
                return
        self._ask(LooseChange(path))

    def _show(self, covers: Sequence[Cover], always: bool = False) -> None:
        """Has these covers mounted, but for those on a file that the tree itself has just written."""
        own = {it.path for it in covers if 0 < it.changed < self._written.get(it.path, 0)}
        wanted = in_view([it for it in covers if it.path not in own], self._files, self._layout)
        self.special_marks = frozenset([*DOTENV_MARKS, *(name for it in wanted for name in it.objects)])
        if always or wanted != self._covers:
            self._ask(SetCovers(wanted))
            self._covers = wanted
            self._ever_covered.update(cover.path for cover in wanted)

    def _ask(self, request: object) -> None:
        self._mounter.send(request)
        answer, _ = self._mounter.receive()
        assert isinstance(answer, Mounted)
        if answer.failure:
            raise WallError(f"the sandbox's mounts could not be changed, so it was ended: {answer.failure}")

    def _is_withheld(self, path: bytes) -> bool:
        """The tree reads its log, so the host is asked only about a name in a folder that it can list."""
        for name in reversed([path, *folders_above(path)]):  # From the top, so that no wire is tripped.
            with contextlib.suppress(OSError):
                if os.readlink(name).startswith(WIRES):
                    return True
        try:
            os.stat(path)
        except PermissionError:
            return True
        except OSError:
            if os.path.dirname(path) in self._layout.ways():
                return self._hosts_status(path) is not None
            return self._layout.mount_of(path).kind == "lid"
        return not os.access(path, os.R_OK)  # It may lead through a link to what is open.

    def _hosts_status(self, path: bytes) -> os.stat_result | None:
        try:
            return os.lstat(path.lstrip(b"/"), dir_fd=self._host)
        except OSError:
            return None

    def _hosts_folder(self, path: bytes, make: bool) -> int:
        try:
            return libc.open_without_links(self._host, b"." + path, os.O_PATH | os.O_DIRECTORY)
        except FileNotFoundError:
            if not make:
                raise
        above = self._hosts_folder(os.path.dirname(path), make)
        try:
            os.mkdir(os.path.basename(path), 0o755, dir_fd=above)
        finally:
            os.close(above)
        return self._hosts_folder(path, make=False)
