"""Keeps a workspace's CA and bundles for a day, since making them would slow each launch by a third.

Only sandboxes trust that CA, and the state folder is hidden from them.
"""

import contextlib
import json
import os
import time

from egress.inspect.trust import Authority, Trust, Wanted
from pinfold import places
from pinfold.atomic import write_atomically

VERSION = 1
KEPT_SECONDS = 86_400


def new_trust(wanted: Wanted) -> Trust:
    from egress.inspect.bundles import make_trust

    return make_trust(wanted)


def stamps(paths: list[str]) -> list[object]:
    """Differs once one of these files has changed, or a hashed folder among them has another root."""
    folders = {os.path.dirname(path) for path in paths if path[-2:] == ".0"}
    found: list[object] = []
    for path in (*paths, *sorted(folders)):
        with contextlib.suppress(OSError):
            found.append([path, (status := os.stat(path)).st_ino, status.st_ctime_ns])
    return found


def load(path: str, wanted: Wanted) -> Trust | None:
    """The file is a line of JSON, and then the content of the roots and of each bundle."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError), open(path, "rb") as file:
        head = json.loads(file.readline())
        is_fresh = head["v"] == VERSION and 0 <= time.time() - head["made"] < KEPT_SECONDS
        if is_fresh and head["wanted"] == list(wanted) and head["stamps"] == stamps(head["read"]):
            files = {name: file.read(size) for name, size in head["sizes"].items()}
            if list(map(len, files.values())) == list(head["sizes"].values()):
                return Trust(Authority(*head["authority"]), files.pop("").decode(), files, head["read"])
    return None


def save(path: str, wanted: Wanted, trust: Trust) -> None:
    files, folder = {"": trust.roots.encode(), **trust.files}, places.make_private(os.path.dirname(path))
    head = {"v": VERSION, "made": time.time(), "wanted": wanted, "authority": trust.authority}
    head |= {"read": trust.read, "stamps": stamps(trust.read), "sizes": {it: len(files[it]) for it in files}}
    write_atomically(path, b"".join([json.dumps(head).encode(), b"\n", *files.values()]))
    for entry in os.scandir(folder):
        if time.time() - entry.stat().st_mtime > KEPT_SECONDS:
            os.unlink(entry.path)


def kept_trust(path: str, wanted: Wanted) -> Trust:
    if (trust := load(path, wanted)) is None:
        trust = new_trust(wanted)
        with contextlib.suppress(OSError):
            save(path, wanted, trust)
    return trust
