"""Keeps pinfold from importing what a sandbox may have written.

PYTHONPATH and editable installs put a project's folders on `sys.path`, and pinfold loads modules while the
command runs. Even the last folder would do, since the standard library tries modules that are absent.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

PACKAGES = ("egress", "fsguard", "pinfold")
_LIBRARIES = ("cffi", "dnslib", "httptools", "idna", "mitmproxy", "psutil", "rich", "tomli", "tomlkit")
_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def _is_installation(folder: str) -> bool:
    """Whether it is Python's own, or one that installers fill, and so is protected as a whole."""
    prefixes = (sys.base_prefix, sys.base_exec_prefix)
    return folder.endswith("-packages") or folder.startswith(tuple(f"{it}/lib" for it in prefixes))


class _Finder:
    """Takes the place of the finder that searches `sys.path`. Packages are searched as ever."""

    def __init__(self, folders: list[str]) -> None:
        self._folders = folders

    def __getattr__(self, name: str) -> object:
        return getattr(PathFinder, name)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if path is None:
            path = [_ROOT] if name in PACKAGES else self._folders
        return PathFinder.find_spec(name, path, target)


def narrow() -> None:
    """Beside the installations, a folder stays if it has a library that they lack, as with `--target`."""
    installations = list(filter(_is_installation, sys.path))
    if installations == sys.path:
        return
    lacking = [name for name in _LIBRARIES if not PathFinder.find_spec(name, installations)]
    kept = [
        folder
        for folder in sys.path
        if folder in installations or any(PathFinder.find_spec(name, [folder]) for name in lacking)
    ]
    sys.meta_path[:] = [_Finder(kept) if finder is PathFinder else finder for finder in sys.meta_path]
