"""Which logs a workspace has, and when the old ones go."""

import contextlib
import fcntl
import os

SUFFIX = ".jsonl"
WORKSPACE_FILE = "workspace"
MOST_RUNS = 1000
MOST_BYTES = 256 << 20
LONGEST_AGE = 30 * 24 * 3600


def log_files(folder: str) -> list[str]:
    """Oldest first: a run's name starts with its time."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    return [os.path.join(folder, name) for name in sorted(names) if name.endswith(SUFFIX)]


def is_under_way(path: str) -> bool:
    """A run holds a lock on its log, which the kernel drops however the run ends."""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def prune(folder: str, now: float) -> None:
    total = 0
    with contextlib.suppress(OSError):  # Another run may be pruning too, and will finish the job.
        for newer, path in enumerate(reversed(log_files(folder))):
            status = os.stat(path)
            total += status.st_size
            expired = newer >= MOST_RUNS or total > MOST_BYTES or now - status.st_mtime > LONGEST_AGE
            if expired and not is_under_way(path):
                os.unlink(path)
