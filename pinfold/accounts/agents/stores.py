"""Where a sign-in is kept outside, and the locks that its agent takes there."""

import contextlib
import fcntl
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from pinfold.hostile import read_real

LARGEST_SIGN_IN = 1 << 20
LOCK_SECONDS = 20
# A folder that serves as a lock is touched while it is held, and counts as abandoned some time after that.
TOUCH_SECONDS, ABANDONED_SECONDS = 2, 60
SECURITY = "/usr/bin/security"
LONGEST_SECURITY_LINE = 4032


class SignInStore(Protocol):
    """Holds one JSON document. `is_slow` says that it should not be read for each request."""

    is_slow: bool

    def read(self) -> bytes:
        """Empty if there is none."""

    def can_write(self, size: int) -> bool:
        """Asked before a token is spent."""

    def write(self, content: bytes) -> None:
        """Raises OSError."""


class File:
    """A `SignInStore` that is a file, at a `path` that is free of links."""

    is_slow = False

    def __init__(self, path: str, may_write: bool = True) -> None:
        self._path, self._may_write = path, may_write

    def read(self) -> bytes:
        return read_real(self._path, LARGEST_SIGN_IN) or b""

    def can_write(self, size: int) -> bool:
        folder = os.path.dirname(self._path)
        is_writable = os.access(self._path if os.path.exists(self._path) else folder, os.W_OK)
        return self._may_write and is_writable and os.statvfs(folder).f_bavail > 0

    def write(self, content: bytes) -> None:
        """In place only if it cannot be replaced: the disk is full, or a container mounts this one file."""
        if not self._may_write:
            raise PermissionError(0, "the policy denies that")
        try:
            self._replace(content)
        except OSError:
            with open(os.open(self._path, os.O_RDWR | os.O_NOFOLLOW), "r+b") as file:
                # JSON may end in spaces, so the old text stays valid until there is room for the new.
                size = file.seek(0, os.SEEK_END)
                file.write(b" " * (len(content) - size))
                file.seek(0)
                file.write(content.ljust(size))
                file.flush()
                os.fsync(file.fileno())

    def _replace(self, content: bytes) -> None:
        draft = f"{self._path}.pinfold-{os.urandom(8).hex()}"
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(content)
                file.flush()
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(self._path)
                    if status.st_uid != os.geteuid():
                        os.fchown(file.fileno(), status.st_uid, status.st_gid)
                    os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))
                os.fsync(file.fileno())
            os.replace(draft, self._path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)


class Keychain:
    """An item of the macOS keychain. Its content never stands in an argument, where `ps` would show it."""

    is_slow = True

    def __init__(self, service: str, account: str) -> None:
        self._service, self._account = service, account

    def read(self) -> bytes:
        found = self._run(["find-generic-password", "-a", self._account, "-s", self._service, "-w"]).strip()
        with contextlib.suppress(ValueError):
            return bytes.fromhex(found.decode())  # So it prints what is not plain ASCII.
        return found

    def can_write(self, size: int) -> bool:
        """`security -i` cuts a longer line in two."""
        return len(self._command(bytes(size))) <= LONGEST_SECURITY_LINE

    def write(self, content: bytes) -> None:
        if self.can_write(len(content)):
            self._run(["-i"], self._command(content))
        if self.read() != content:
            raise OSError(0, "the keychain did not take it")

    def _command(self, content: bytes) -> bytes:
        return (
            f'add-generic-password -U -a "{self._account}" -s "{self._service}" -X {content.hex()}\n'.encode()
        )

    def _run(self, words: list[str], commands: bytes = b"") -> bytes:
        import subprocess

        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(
                [SECURITY, *words], input=commands, capture_output=True, cwd="/", timeout=10, check=True
            ).stdout
        return b""


def _wait_for(attempt: Callable[[], object], deadline: float) -> None:
    while True:
        try:
            attempt()
            return
        except (FileExistsError, BlockingIOError):
            if time.monotonic() > deadline:
                raise TimeoutError(0, "another program holds its lock") from None
            time.sleep(0.05)


@contextlib.contextmanager
def _flock(path: str, deadline: float) -> Iterator[None]:
    descriptor = os.open(
        path, os.O_RDONLY | os.O_NOFOLLOW | (0 if os.path.isdir(path) else os.O_CREAT), 0o600
    )
    try:
        _wait_for(lambda: fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB), deadline)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _folder_lock(path: str, deadline: float) -> Iterator[None]:
    """Holds a lock that is a folder, as Node's proper-lockfile does."""

    def take() -> None:
        with contextlib.suppress(FileNotFoundError):
            if time.time() - os.lstat(path).st_mtime > ABANDONED_SECONDS:
                os.rmdir(path)
        os.mkdir(path)

    def keep() -> None:
        while not released.wait(TOUCH_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(path, follow_symlinks=False)

    _wait_for(take, deadline)
    released = threading.Event()
    try:
        threading.Thread(target=keep, daemon=True).start()
        yield
    finally:
        released.set()
        with contextlib.suppress(OSError):
            os.rmdir(path)


@contextlib.contextmanager
def locked(kind: str, paths: Sequence[str]) -> Iterator[None]:
    """Holds locks of the `kind` "folder" or "flock", taken in order. Raises OSError."""
    deadline = time.monotonic() + LOCK_SECONDS
    with contextlib.ExitStack() as stack:
        for path in paths:
            stack.enter_context((_folder_lock if kind == "folder" else _flock)(path, deadline))
        yield
