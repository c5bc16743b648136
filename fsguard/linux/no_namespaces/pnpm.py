"""Gives pnpm the path of its store as the side that it runs on spells it.

pnpm records that path in `node_modules`, and adds nothing there while its own differs. A mount would give the
private home the real one's path. Here the record keeps the real path, and reads inside with the private one.
"""

import contextlib
import fcntl
import os
import re
import stat

from fsguard.copying import take_lease
from fsguard.linux.kernel.libc import AT_FDCWD, open_without_links
from fsguard.rules.policy import PrivateHome

RECORD = b"/.modules.yaml"
_LARGEST = 16 << 20


def _with_home(content: bytes, old: bytes, new: bytes) -> bytes:
    return re.sub(
        rb"(storeDir\"?: [\"']?)%s(?=/\.)" % re.escape(old), lambda it: it[1] + new, content, count=1
    )


def _content(descriptor: int) -> bytes:
    """Empty for all but a regular file with one name."""
    status = os.fstat(descriptor)
    is_plain = stat.S_ISREG(status.st_mode) and status.st_size < _LARGEST and status.st_nlink == 1
    return os.pread(descriptor, status.st_size, 0) if is_plain else b""


def for_inside(path: bytes, home: PrivateHome) -> bytes | None:
    """What the tree is to read in place of the record, if that differs."""
    with contextlib.suppress(OSError), open(open_without_links(AT_FDCWD, path, os.O_NONBLOCK), "rb") as file:
        content = _content(file.fileno())
        # The private home's own path usually starts with the real one's.
        shown = _with_home(_with_home(content, home.folder, home.real), home.real, home.folder)
        return shown if shown != content else None
    return None


class WrittenRecords(dict[bytes, PrivateHome]):
    """A chore: puts the real path back into each record that the tree has written, once that is closed."""

    def __bool__(self) -> bool:
        return len(self) > 0

    def review(self) -> None:
        for path, home in list(self.items()):
            try:
                with open(open_without_links(AT_FDCWD, path, os.O_RDWR | os.O_NONBLOCK), "r+b", 0) as file:
                    take_lease(file.fileno(), fcntl.F_WRLCK)
                    content = _content(file.fileno())
                    if (stored := _with_home(content, home.folder, home.real)) != content:
                        file.truncate(file.write(stored))
            except BlockingIOError:
                continue  # A lease is refused while another has the file open.
            except OSError:
                pass
            del self[path]
