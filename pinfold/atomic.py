"""Replaces a file so that a reader, or a crash, finds either the old content or the new."""

import contextlib
import os


def write_atomically(path: str, data: bytes, mode: int = 0o600) -> None:
    """The folder must exist. A symbolic link at `path` is replaced, not followed."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name[:40]}.{os.urandom(8).hex()}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
        raise
