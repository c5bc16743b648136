"""Reads programs from disk for `fsguard.rules.launches`, which does no I/O of its own."""

import hashlib
import os

from fsguard.rules.launches import HEAD_SIZE


class HostProgramReader:
    """A `ProgramReader` for this process's own view, outside any run."""

    def resolve(self, path: bytes) -> bytes | None:
        return os.path.realpath(path) if os.path.exists(path) else None

    def read_link(self, path: bytes) -> bytes | None:
        return os.readlink(path) if os.path.islink(path) else None

    def head(self, real_path: bytes) -> bytes:
        if not (os.path.isfile(real_path) and os.access(real_path, os.R_OK)):
            return b""
        with open(real_path, "rb") as file:
            return file.read(HEAD_SIZE)

    def digest(self, real_path: bytes) -> str | None:
        if not os.path.isfile(real_path):
            return ""  # A program that is not installed can still be judged by its name.
        if not os.access(real_path, os.R_OK):
            return None
        with open(real_path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def written(self, real_path: bytes) -> bool:
        return False
