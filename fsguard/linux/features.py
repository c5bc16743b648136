"""What this kernel can do, from one table."""

import errno
import os
from typing import NamedTuple

from fsguard.linux import kernel
from fsguard.wall import WallError

OLDEST_LINUX = (5, 15)
_LANDLOCK_VERSION, _LANDLOCK_ERRATA = 1, 2
_SIGNAL_ERRATUM = 1 << 1


class Features(NamedTuple):
    landlock: int
    # Landlock governs links and renames between folders, and truncation.
    refer: bool
    truncate: bool
    # Landlock keeps signals and abstract sockets inside the tree.
    scopes: bool
    # Landlock governs unix sockets reached by path, addressed datagrams included.
    unix_paths: bool
    # A signal cannot interrupt a call that the gate has begun.
    killable_wait: bool
    # A trapped call hands its CPU straight to the gate.
    synchronous_wake: bool


def features_of(release: tuple[int, int], landlock: int, signal_erratum_fixed: bool = True) -> Features:
    return Features(
        landlock=landlock,
        refer=landlock >= 2,
        truncate=landlock >= 3,
        # Before the erratum's fix, scoped threads of one process could not signal each other.
        scopes=landlock >= 6 and signal_erratum_fixed,
        unix_paths=landlock >= 9,
        killable_wait=release >= (5, 19),
        synchronous_wake=release >= (6, 6),
    )


def _signal_erratum_fixed() -> bool:
    try:
        return bool(kernel.syscall("landlock_create_ruleset", 0, 0, _LANDLOCK_ERRATA) & _SIGNAL_ERRATUM)
    except OSError:
        return False


def probe() -> Features:
    text = os.uname().release
    major, minor = text.replace("-", ".").split(".")[:2]
    release = (int(major), int(minor))
    if release < OLDEST_LINUX:
        raise WallError(f"the sandbox needs Linux 5.15 or later, and this is {text}. Upgrade the kernel.")
    try:
        landlock = kernel.syscall("landlock_create_ruleset", 0, 0, _LANDLOCK_VERSION)
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:
            fix = "Add `landlock` to the kernel's `lsm=` boot parameter."
        else:
            fix = "Use a kernel with CONFIG_SECURITY_LANDLOCK, and let a container make its calls."
        raise WallError(f"the sandbox needs Landlock, which is missing ({error.strerror}). {fix}") from None
    return features_of(release, landlock, _signal_erratum_fixed())
