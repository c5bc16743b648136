"""A run's own folder on the host, in place of private mounts."""

import contextlib
import os
import shutil
from typing import NamedTuple

from fsguard.linux import mounts
from fsguard.wall import WallError


class Scratch(NamedTuple):
    root: bytes

    @property
    def temp(self) -> bytes:
        return self.root + b"/tmp"

    @property
    def shared_memory(self) -> bytes:
        return self.root + b"/shm"

    @property
    def published(self) -> bytes:
        return self.root + b"/run"

    def create(self) -> None:
        try:
            os.mkdir(self.root, 0o700)
        except OSError as error:
            raise WallError(
                f"the run's temp folder cannot be made in /tmp ({error.strerror}). Make /tmp writable. "
                "Inside another sandbox, run pinfold outside it."
            ) from None
        for folder in (self.temp, self.shared_memory, self.published):
            os.mkdir(folder, 0o700)
        for name, content in mounts.name_service_files().items():
            with open(self.published + b"/" + name, "xb") as file:
                file.write(content)

    def remove(self) -> None:
        """Go's module cache, for one, leaves folders that their owner cannot write."""
        for parent, folders, _ in os.walk(self.root):
            for path in (os.path.join(parent, name) for name in folders):
                with contextlib.suppress(OSError):
                    if not os.path.islink(path):
                        os.chmod(path, 0o700)
        shutil.rmtree(self.root, ignore_errors=True)


def choose() -> Scratch:
    """Every other run has /tmp closed or replaced. The path is short, as a unix socket's must be."""
    return Scratch(os.path.realpath(b"/tmp") + b"/pinfold-" + os.urandom(6).hex().encode())
