"""What must be readable for the programs on PATH to work, and no more than that.

A folder on PATH often lies beside credentials (~/.cargo/bin, ~/.fly/bin), or inside another project. So the
folder above it is opened whole only if it shows itself to be an installation.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable

from pinfold.policy.site import within

_PROGRAM_FOLDERS = ("bin", ".bin", "sbin", "shims", "condabin")
# One of these beside `bin` marks a virtual environment, conda, a JDK, Go, Node, Python or Maven.
_INSTALLATION_MARKS = (
    *("pyvenv.cfg", "conda-meta", "lib/jvm.cfg", "jre/lib", "pkg/tool", "include/node"),
    *("lib/pkgconfig/python3.pc", "bin/m2.conf"),
)
# A folder that is named after a version has a program's files, and not its user's.
_UP_TO_A_VERSION = r".*/[^/]*\d+\.\d+[^/]*(?=/)"
_SUPPORT = ("lib", "lib64", "libexec", "include", "share")
_MOST_PROGRAMS = 2000


class Toolchains:
    """Collects the paths to open, beyond the folders that are open already.

    `is_planted(path)` says that a path leads through a link that a sandbox could have made. Such a link could
    be aimed at anything, and is never followed.
    """

    def __init__(
        self,
        home: str,
        workspace: str,
        open_folders: Iterable[str],
        real_path: Callable[[str], str],
        is_planted: Callable[[str], bool],
    ) -> None:
        self.paths: dict[str, None] = {}
        self._home, self._workspace, self._is_planted = home, workspace, is_planted
        self._real_path = real_path
        self._open = tuple(f"{folder}/" for folder in open_folders)
        self._seen: set[str] = set()

    def add_folders(self, folders: Iterable[str]) -> None:
        for folder in filter(os.path.isdir, folders):
            real = self._real_path(folder)
            if self._is_settled(real):
                self.paths[folder] = None
                if real == "/usr/local/bin":
                    self._add_links_home(folder)
            elif not within(self._home, real) and not self._is_planted(folder):
                self._add_folder(folder, real)

    def _is_settled(self, real: str) -> bool:
        slashed = f"{real}/"
        if within(real, self._home):
            # A home may lie in a system folder, such as /usr/home, whose grant stops there.
            return any(slashed.startswith(it) for it in self._open if within(it[:-1], self._home))
        return slashed.startswith(self._open)

    def _add_folder(self, folder: str, real: str) -> None:
        in_home = within(real, self._home)
        if os.path.basename(real) in _PROGRAM_FOLDERS and not os.path.lexists(f"{real}/.git"):
            self.paths[folder] = None
            if not self._add_prefix(os.path.dirname(real)):
                self._add_programs(folder, links_only=True)
        elif in_home or self._is_in_a_project(real) or within(self._workspace, real):
            self._add_programs(folder, links_only=False)
            self._add_prefix(real)
        else:
            self.paths[folder] = None

    def _add_prefix(self, prefix: str) -> bool:
        """Opens what the programs in `prefix/bin` need beside it. True if that is all of `prefix`."""
        if within(self._home, prefix) or within(self._workspace, prefix) or prefix in ("/tmp", "/var/tmp"):
            return False
        if prefix in self._seen:
            return prefix in self.paths
        self._seen.add(prefix)
        is_shared = prefix == f"{self._home}/.local"
        has_mark = any(os.path.exists(f"{prefix}/{mark}") for mark in _INSTALLATION_MARKS)
        if has_mark and not is_shared and not os.path.lexists(f"{prefix}/.git"):
            self.paths[prefix] = None
            if os.path.exists(f"{prefix}/pyvenv.cfg"):
                self._add_program(f"{prefix}/bin/python")
            return True
        if is_shared or not self._is_in_a_project(prefix):
            # ~/.local/share has every program's data, and its credentials.
            names = (name for name in _SUPPORT if name != "share" or not is_shared)
            self.paths |= dict.fromkeys(filter(os.path.isdir, (f"{prefix}/{name}" for name in names)))
        return False

    def _add_programs(self, folder: str, links_only: bool) -> None:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            found = list(itertools.islice(entries, _MOST_PROGRAMS))
            if links_only:  # The folder is open, so of links with one target, as rustup's are, one will do.
                found = list({os.readlink(it.path): it for it in found if it.is_symlink()}.values())
            for entry in found:
                self._add_program(entry.path)

    def _add_program(self, path: str) -> None:
        real = self._real_path(path)
        if self._is_settled(real) or not os.path.isfile(real) or not os.access(real, os.X_OK):
            return
        if self._is_planted(path):
            return
        self.paths[path] = None
        package, found, _ = real.partition("/node_modules/")
        folder = os.path.dirname(real)
        if found:
            self.paths[f"{package}/node_modules"] = None
        elif (version := re.match(_UP_TO_A_VERSION, real)) and self._is_a_programs_own(version[0]):
            self.paths[version[0]] = None
        else:
            self._add_prefix(os.path.dirname(folder) if os.path.basename(folder) == "bin" else folder)

    def _add_links_home(self, folder: str) -> None:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_symlink() and within(os.readlink(entry.path), self._home):
                    self._add_program(entry.path)

    def _is_a_programs_own(self, folder: str) -> bool:
        is_apart = folder.startswith(f"{self._home}/.") and os.path.dirname(folder) != self._home
        return is_apart and not within(self._workspace, folder) and not self._is_in_a_project(folder)

    def _is_in_a_project(self, folder: str) -> bool:
        """Whether it lies in a repository, other than one that keeps the home's own dotfiles."""
        while not within(self._home, folder):
            if os.path.lexists(f"{folder}/.git"):
                return True
            folder = os.path.dirname(folder)
        return False
