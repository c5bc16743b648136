"""Makes the names in closed folders and in the private home: ways, links and placeholders.

A way is a closed folder that leads to something open. Each of the host's other names in it gets a
placeholder, an empty entry of mode 0, so that naming it gives EACCES and not "no such file". Most lie behind
a tripwire. A mount point starts as a placeholder too. Nothing here follows a link.
"""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Iterator, Mapping

from fsguard.linux.kernel import libc
from fsguard.linux.kernel.libc import AT_FDCWD
from fsguard.linux.layout import PUBLISHED, WIRES, Layout

# Each placeholder takes time at every launch. A name past these is simply absent.
MOST_NAMES = 512
# Tools look for these in every folder above the project, as for dot-names. Absence is the answer they can
# take. Not so for `go.work`, without which Go would quietly build with other versions of the modules.
_SOUGHT_ABOVE = (
    *(b"AGENTS.md", b"CLAUDE.md", b"GEMINI.md", b"Cargo.toml", b"rust-toolchain.toml", b"go.mod"),
    *(b"node_modules", b"package.json", b"package-lock.json", b"pnpm-workspace.yaml", b"yarn.lock"),
    *(b"jsconfig.json", b"tsconfig.json", b"mise.toml", b"settings.gradle"),
    *(b"pyproject.toml", b"pytest.ini", b"setup.cfg", b"tox.ini", b"uv.toml"),
)
# Programs look in these for optional services, which is no block to tell of.
_PROBED = (b"/run", b"/var/cache", b"/var/db", b"/var/lib", b"/var/mail", b"/var/spool")
_SHUT = {stat.S_IFDIR: PUBLISHED + b"/shut", stat.S_IFREG: PUBLISHED + b"/lid"}

# The entries of a folder, each with its file type or, for a symbolic link, its target.
FolderContents = dict[bytes, int | bytes]


@contextlib.contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def pinned(path: bytes) -> contextlib.AbstractContextManager[int]:
    return _closing(libc.open_without_links(AT_FDCWD, path, os.O_PATH))


def _make(folder: int, name: bytes, what: int | bytes, mode: int = 0) -> None:
    try:
        if isinstance(what, bytes):
            os.symlink(what, name, dir_fd=folder)
        elif what == stat.S_IFDIR:
            os.mkdir(name, mode, dir_fd=folder)
        else:
            os.mknod(name, what, dir_fd=folder)
    except FileExistsError:
        pass


def _clear(folder: int, name: bytes) -> None:
    """Frees a name. What a sandbox has stored under it is kept, under another."""
    with contextlib.suppress(FileNotFoundError):
        status = os.lstat(name, dir_fd=folder)
        if stat.S_ISLNK(status.st_mode):
            os.unlink(name, dir_fd=folder)
        elif not remove_placeholder(folder, name):
            aside = b".displaced-%s-%s" % (os.urandom(4).hex().encode(), name[:200])
            os.rename(name, aside, src_dir_fd=folder, dst_dir_fd=folder)


def remove_placeholder(folder: int, name: bytes) -> bool:
    try:
        status = os.lstat(name, dir_fd=folder)
        if stat.S_ISDIR(status.st_mode):
            os.rmdir(name, dir_fd=folder)
        elif status.st_size == 0 and not stat.S_IMODE(status.st_mode):
            os.unlink(name, dir_fd=folder)
        else:
            return False
    except OSError:
        return False
    return True


def _open_as(path: bytes, is_folder: bool, mode: int) -> int:
    try:
        found = libc.open_without_links(AT_FDCWD, path, os.O_PATH)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
    else:
        if stat.S_ISDIR(os.fstat(found).st_mode) == is_folder:
            return found
        os.close(found)
    above, name = os.path.split(path)
    with _closing(_open_as(above, True, 0o755)) as folder:
        kind = stat.S_IFDIR if is_folder else stat.S_IFREG
        with contextlib.suppress(FileNotFoundError):
            # Another launch may have made it meanwhile, and mounted on it.
            if stat.S_IFMT(os.lstat(name, dir_fd=folder).st_mode) != kind:
                _clear(folder, name)
        _make(folder, name, kind, mode)
        return libc.open_without_links(folder, name, os.O_PATH)


def made(path: bytes, is_folder: bool) -> contextlib.AbstractContextManager[int]:
    """Pins the folder or file at `path`. If there is none, a placeholder takes the place of whatever is."""
    return _closing(_open_as(path, is_folder, 0))


def _type_of(entry: os.DirEntry[bytes]) -> int:
    """Whatever is neither a folder nor a file passes for a socket, so that the gate explains a `connect`."""
    return stat.S_IFDIR if entry.is_dir() else stat.S_IFREG if entry.is_file() else stat.S_IFSOCK


def _names_in(folder: bytes) -> FolderContents:
    names: FolderContents = {}
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        sought = (it for it in entries if not it.name.startswith(b".") and it.name not in _SOUGHT_ABOVE)
        for entry in itertools.islice(sought, MOST_NAMES):
            names[entry.name] = os.readlink(entry.path) if entry.is_symlink() else _type_of(entry)
    return names


def list_ways(layout: Layout) -> dict[bytes, FolderContents]:
    """What the host has in each way, and in the real home. Call it while paths are still the host's."""
    homes = [mount.path for mount in layout.mounts if mount.kind == "home"]
    return {folder: _names_in(folder) for folder in (*homes, *layout.ways()) if os.path.isdir(folder)}


def _put_link(folder: int, name: bytes, target: bytes) -> None:
    with contextlib.suppress(OSError):
        if os.readlink(name, dir_fd=folder) == target:
            return
    _clear(folder, name)
    _make(folder, name, target)


def _wired(way: bytes, names: FolderContents) -> FolderContents:
    """The same names, with a tripwire in place of each folder and file."""
    top = way.rstrip(b"/") + b"/"
    closed = {name: _SHUT[it] for name, it in names.items() if it in _SHUT and top + name not in _PROBED}
    if not closed or way in _PROBED or way.startswith(b"/run/"):
        return names
    os.close(_open_as(_SHUT[stat.S_IFDIR], True, 0))
    with _closing(_open_as(WIRES + way, True, 0o755)) as folder:
        for name, target in closed.items():
            _make(folder, name, target)
    return names | {name: WIRES + top + name for name in closed}


def _furnish_home(path: bytes, names: FolderContents) -> None:
    """The private home lasts, so it has an earlier launch's placeholders. The tree can make no such name."""
    with _closing(libc.open_without_links(AT_FDCWD, path, os.O_RDONLY | os.O_DIRECTORY)) as home:
        with os.scandir(home) as entries:
            present = {os.fsencode(it.name): it.is_symlink() for it in entries if it.name[0] != "."}
        for name, is_link in present.items():
            with contextlib.suppress(OSError):  # Another launch may be at the same work.
                if is_link and os.readlink(name, dir_fd=home) != names.get(name):
                    os.unlink(name, dir_fd=home)
            if name not in names:
                remove_placeholder(home, name)
        for name, what in names.items():
            # A tripwire displaces nothing, since a run may have a mount there.
            if isinstance(what, bytes) and not what.startswith(WIRES):
                _put_link(home, name, what)
            else:
                _make(home, name, what)


def furnish(layout: Layout, names: Mapping[bytes, FolderContents]) -> None:
    """Opens each way that `list_ways` gave, fills it with placeholders, and makes the layout's links."""
    for path in (*names, *(it for it in layout.ways() if it not in names and os.path.isdir(it))):
        if layout.mount_of(path).kind == "home":
            _furnish_home(path, _wired(path, names[path]))
            continue
        with made(path, is_folder=True) as way:
            os.chmod(b"/proc/self/fd/%d" % way, 0o555)
            for name, what in _wired(path, names.get(path, {})).items():
                _make(way, name, what)
    for link in layout.links:
        above, name = os.path.split(link.path)
        with _closing(_open_as(above, True, 0o755)) as folder:
            _put_link(folder, name, link.target)
    for above, name in map(os.path.split, layout.loose):
        if layout.mount_of(above).kind != "host":
            # What the tree has kept under this name must not pass for the host's. A mount point gives EBUSY.
            with _closing(_open_as(above, True, 0o755)) as folder, contextlib.suppress(OSError):
                _clear(folder, name)
