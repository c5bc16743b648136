"""Builds the tree's view of the filesystem, inside its new mount and PID namespaces.

The order is forced. Folders get their twins first. The host's folders are cloned next, while they are still
visible and writable. Then the root turns read-only, each mount goes on after those above it, and copies cover
files. The tree cannot take a mount off again, since of the namespace's processes only the reaper keeps a
capability.

The private home is the tree's to change, and another run's too. So no path is followed through a link here:
each mount point is made by descriptor, and each mount attached to one.
"""

import contextlib
import errno
import os
import stat
import struct
from collections.abc import Iterable, Mapping, Sequence

from fsguard.linux.kernel import libc
from fsguard.linux.kernel.libc import AT_EMPTY_PATH, AT_FDCWD
from fsguard.linux.layout import PUBLISHED, Layout, Mount
from fsguard.linux.messages import Copy, Launch
from fsguard.linux.mount_table import other_procs
from fsguard.linux.namespaces import points
from fsguard.rules.policy import Cover
from fsguard.wall import NamespacesRefusedError

# Where a folder's twin is put together. Nothing reads it during the launch.
_WORKBENCH = b"/sys"

_MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_REC, _MS_PRIVATE = 2, 4, 8, 1 << 14, 1 << 18
_MOUNT_ATTR_RDONLY, _MOUNT_ATTR_NOSUID, _MOUNT_ATTR_NODEV = 1, 2, 4
_AT_RECURSIVE, _OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH, _MNT_DETACH = 0x8000, 1, 4, 2
_MOVE_MOUNT_T_EMPTY_PATH, _UMOUNT_NOFOLLOW = 0x40, 8
_DEVICE_LINKS = {
    b"fd": b"/proc/self/fd",
    b"stdin": b"/proc/self/fd/0",
    b"stdout": b"/proc/self/fd/1",
    b"stderr": b"/proc/self/fd/2",
    b"ptmx": b"pts/ptmx",
}


def _restrict(descriptor: int, path: bytes, attributes: int, flags: int = _AT_RECURSIVE) -> None:
    """Sets `attributes` on a mount and, by default, on all beneath it."""
    request = struct.pack("QQQQ", attributes, 0, 0, 0)  # struct mount_attr
    libc.syscall("mount_setattr", descriptor, path, AT_EMPTY_PATH | flags, request, len(request))


def clone(path: bytes, attributes: int) -> int:
    """A bind mount of `path` that is not attached anywhere yet, as a descriptor."""
    # Another run may be writing the same folders, and must not be able to swap a link in.
    pinned = libc.open_without_links(AT_FDCWD, path, os.O_PATH)
    flags = _OPEN_TREE_CLONE | _AT_RECURSIVE | AT_EMPTY_PATH | os.O_CLOEXEC
    tree = libc.syscall("open_tree", pinned, b"", flags)
    os.close(pinned)
    if attributes:
        _restrict(tree, b"", attributes)
    return tree


def _attach(tree: int, path: bytes) -> None:
    """A symbolic link at `path` is covered itself, not followed."""
    libc.syscall("move_mount", tree, b"", AT_FDCWD, path, _MOVE_MOUNT_F_EMPTY_PATH)
    os.close(tree)


def _mount_empty(path: bytes, mode: int) -> None:
    libc.syscall("mount", b"tmpfs", path, b"tmpfs", _MS_NOSUID | _MS_NODEV, b"mode=%o" % mode)


def _create(path: bytes, mode: int, content: bytes = b"") -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)


def _attach_to(tree: int, point: int) -> None:
    try:
        libc.syscall("move_mount", tree, b"", point, b"", _MOVE_MOUNT_F_EMPTY_PATH | _MOVE_MOUNT_T_EMPTY_PATH)
    finally:
        os.close(tree)


def attach(tree: int, path: bytes, make: bool) -> None:
    """With `make`, the mount point is made if need be. That is never for a folder of the host's."""
    with points.made(path, stat.S_ISDIR(os.fstat(tree).st_mode)) if make else points.pinned(path) as point:
        _attach_to(tree, point)


def detach(path: bytes) -> None:
    """Takes off every mount that lies at `path`."""
    with contextlib.suppress(OSError), points.pinned(os.path.dirname(path)) as folder:
        while True:
            name = b"/proc/self/fd/%d/%s" % (folder, os.path.basename(path))
            libc.syscall("umount2", name, _MNT_DETACH | _UMOUNT_NOFOLLOW)


def _lay_empty(path: bytes, mode: int, make: bool) -> None:
    with points.made(path, is_folder=True) if make else points.pinned(path) as point:
        _mount_empty(b"/proc/self/fd/%d" % point, mode)


def _cover_file(path: bytes, name: bytes) -> None:
    """Shows the published file `name` in place of the one at `path`."""
    _attach(clone(PUBLISHED + b"/" + name, _MOUNT_ATTR_RDONLY), path)


def _show_copies(copies: Iterable[Copy]) -> None:
    for number, copy in enumerate(copies):
        if os.path.lexists(copy.path):
            _create(PUBLISHED + b"/copies/%d" % number, copy.mode, copy.content)
            _cover_file(copy.path, b"copies/%d" % number)


def _show_twin(folder: bytes) -> None:
    """Replaces `folder` by a read-only one of the caller's, in which each entry is a mount of the host's.

    The twin is filled elsewhere and then moved, since the gate may be reading through `folder` meanwhile.
    """
    links, trees = {}, {}
    try:
        for entry in list(os.scandir(folder)):
            if entry.is_symlink():
                links[entry.name] = os.readlink(entry.path)
            else:
                trees[entry.name] = clone(entry.path, 0), entry.is_dir()
    except OSError:
        # An entry has just gone, or is a stale network mount. The folder stays as it is, which opens nothing.
        for tree, _ in trees.values():
            os.close(tree)
        return
    _mount_empty(_WORKBENCH, stat.S_IMODE(os.stat(folder).st_mode))
    for name, target in links.items():
        os.symlink(target, _WORKBENCH + b"/" + name)
    for name, (tree, is_folder) in trees.items():
        os.mkdir(_WORKBENCH + b"/" + name) if is_folder else _create(_WORKBENCH + b"/" + name, 0)
        _attach(tree, _WORKBENCH + b"/" + name)
    _restrict(AT_FDCWD, _WORKBENCH, _MOUNT_ATTR_RDONLY, flags=0)
    if folder != b"/":
        libc.syscall("move_mount", AT_FDCWD, _WORKBENCH, AT_FDCWD, folder, 0)
        return
    # As pivot_root(2) advises: the old root lands on top of the new one, and is then taken off. The kernel
    # gives the gate the new root too.
    os.chdir(_WORKBENCH)
    # On an initramfs, or under some seccomp profiles, this fails. Then the twin is what is taken off.
    with contextlib.suppress(OSError):
        libc.syscall("pivot_root", b".", b".")
    libc.syscall("umount2", b".", _MNT_DETACH)
    os.chdir("/")


def _build_dev(devices: dict[bytes, int]) -> None:
    """A /dev with only these cloned `devices`, and pseudo-terminals that are not the host's."""
    mount_dev()
    for path, tree in devices.items():
        attach(tree, path, make=True)
    for name, target in _DEVICE_LINKS.items():
        os.symlink(target, b"/dev/" + name)
    for folder in (b"/dev/pts", b"/dev/shm"):
        os.mkdir(folder, 0o755)
    options = b"newinstance,ptmxmode=0666,mode=0620"
    libc.syscall("mount", b"devpts", b"/dev/pts", b"devpts", _MS_NOSUID | _MS_NOEXEC, options)


def mount_dev() -> None:
    """An empty /dev, but for the folder in which the files that cover others are made."""
    _mount_empty(b"/dev", 0o755)
    for folder in (PUBLISHED, PUBLISHED + b"/copies"):
        os.mkdir(folder, 0o755)
    _create(PUBLISHED + b"/lid", 0)


def _mount_proc() -> None:
    try:
        libc.syscall("mount", b"proc", b"/proc", b"proc", _MS_NOSUID | _MS_NODEV | _MS_NOEXEC, 0)
    except PermissionError:
        raise NamespacesRefusedError("a fresh /proc is refused, as where parts of /proc are masked") from None


def stop_propagation() -> None:
    """What the host mounts from now on does not appear here, where no lid would be ready for it."""
    try:
        libc.syscall("mount", 0, b"/", 0, _MS_REC | _MS_PRIVATE, 0)
    except OSError as error:
        raise NamespacesRefusedError(f"mounts are refused ({error.strerror})") from None


def show_cover(cover: Cover) -> None:
    """Does nothing if the path no longer leads to a file."""
    name = b"lid" if cover.content is None else b"copies/" + os.urandom(8).hex().encode()
    try:
        with points.pinned(cover.path) as point:
            if stat.S_ISDIR(mode := os.fstat(point).st_mode):
                return
            if cover.content is not None:
                _create(PUBLISHED + b"/" + name, mode & 0o777 | 0o600, cover.content)  # `cp` keeps the mode.
            _attach_to(clone(PUBLISHED + b"/" + name, _MOUNT_ATTR_RDONLY), point)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise


def shut(procs: Iterable[bytes]) -> None:
    """Covers further mounts of the host's /proc."""
    for path in filter(os.path.isdir, procs):
        _mount_empty(path, 0)


def attributes_of(mount: Mount) -> int:
    return _MOUNT_ATTR_NOSUID | _MOUNT_ATTR_NODEV | (0 if mount.writable else _MOUNT_ATTR_RDONLY)


def clone_all(mounts: Iterable[Mount], layout: Layout) -> dict[Mount, int | None]:
    """What `lay` needs from the host's own view: a clone for each mount that shows something.

    An empty one has None if it lies over a file. A mount of what has gone, or is not there yet, is left out.
    """
    trees: dict[Mount, int | None] = {}
    for mount in mounts:
        if mount.kind == "home":
            trees[mount] = clone(layout.home, attributes_of(mount))
        elif mount.kind == "host":
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                trees[mount] = clone(mount.path, attributes_of(mount))
        elif os.path.lexists(mount.path) and not os.path.isdir(mount.path):
            trees[mount] = None
    return trees


def lay(mounts: Sequence[Mount], trees: Mapping[Mount, int | None], view: Layout) -> None:
    """Attaches the mounts, each of which comes after those above it. `view` is what they lie in."""
    for mount in mounts:
        make = view.mount_of(os.path.dirname(mount.path)).kind != "host"
        try:
            if mount in trees:
                tree = trees[mount]
                tree = clone(PUBLISHED + b"/lid", _MOUNT_ATTR_RDONLY) if tree is None else tree
                attach(tree, mount.path, make)
            elif mount.kind == "private":
                _lay_empty(mount.path, 0o1777, make)
            elif mount.kind != "host":
                leads_on = any(it.path.startswith(mount.path + b"/") for it in mounts)
                _lay_empty(mount.path, 0o111 if leads_on else 0, make)
        except OSError as error:
            # What the host removed since the plan was made needs no lid.
            if mount.kind not in ("lid", "closed") or error.errno not in (errno.ENOENT, errno.ELOOP):
                raise OSError(error.errno, error.strerror, mount.path) from None


def build(plan: Launch) -> None:
    """The terminal appears as /dev/console, so that `ttyname` has something to find."""
    layout, terminal = plan.layout, plan.terminal
    root, *mounts = layout.mounts
    for folder in plan.twins:
        # One that is about to be covered needs none.
        if layout.mount_of(folder).kind == "host":
            _show_twin(folder)
    trees, names = clone_all(mounts, layout), points.list_ways(layout)
    devices = {path: clone(path, _MOUNT_ATTR_NOSUID | _MOUNT_ATTR_RDONLY) for path in layout.devices}
    if terminal:
        devices[b"/dev/console"] = clone(terminal, _MOUNT_ATTR_NOSUID | _MOUNT_ATTR_RDONLY)
    procs = [path for path in other_procs() if layout.mount_of(path).kind == "host"]
    # The kernel gives a user namespace a /proc no more writable than one that it has already.
    _mount_proc()
    proc = clone(b"/proc", _MOUNT_ATTR_NOSUID)
    _restrict(AT_FDCWD, b"/", attributes_of(root))
    _attach(proc, b"/proc")
    _build_dev(devices)
    lay(mounts, trees, layout)
    points.furnish(layout, names)
    shut(procs)
    _show_copies(plan.copies)
    for cover in plan.covers:
        show_cover(cover)
