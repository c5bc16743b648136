"""What pinfold remembers of a private home, so that a launch redoes only what has changed."""

import contextlib
import json
import os
from typing import Any

from pinfold import places

VERSION = 1
# Differs between installations. Another pinfold may mask more, so it makes each masked copy anew.
MAKER = str(os.stat(os.path.join(os.path.dirname(__file__), "masking", "signs.py")).st_mtime_ns)


class Memory:
    """A JSON file that no sandbox reaches. It lies beside the private home, unless `name` is a full path.

    Each part of a launch has a `section` of its own, and changes that dictionary in place. It `is_lost` if
    there is a file, and that cannot be read.
    """

    def __init__(self, private_home: str, name: str = "memory.json") -> None:
        self._path = path = os.path.join(os.path.dirname(private_home), name)
        self._saved = ""
        self._sections: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError, AttributeError), open(path, encoding="utf-8") as file:
            self._saved = file.read()
            stored = json.loads(self._saved)
            self._sections = stored if stored.get("v") == VERSION else {}
        self.is_lost = not self._sections and os.path.lexists(path)
        if self._sections.get("by") != MAKER:
            self._sections.pop("masked", None)
        self._sections |= {"v": VERSION, "by": MAKER}

    def section(self, name: str) -> dict[str, Any]:
        found: dict[str, Any] = self._sections.setdefault(name, {})
        return found

    def save(self) -> bool:
        """Whether the file now has it all."""
        if (text := json.dumps(self._sections)) == self._saved:
            return True
        from pinfold.atomic import write_atomically

        with contextlib.suppress(OSError):
            places.make_private(os.path.dirname(self._path))
            write_atomically(self._path, text.encode(), sync=False)
            self._saved = text
        return self._saved == text

    def mark_lost(self) -> None:
        """Leaves the file empty, which takes no room on the disk. Raises OSError."""
        self._saved = ""
        places.make_private(os.path.dirname(self._path))
        os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
