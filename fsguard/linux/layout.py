"""Plans the wall for a policy: the mounts, Landlock's grants, and which reads the gate sees.

The gate judges every change to a file by the rules themselves. Reads are far more frequent, so they are left
to the kernel wherever mounts can say all that the rules do.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from fsguard.linux import mount_table
from fsguard.rules import globs, spelling
from fsguard.rules.aliases import other_names
from fsguard.rules.paths import FilePolicy, Kind, PathRule
from fsguard.rules.policy import Cover, Link, Policy

# "unwatched": the mounts alone decide. "watched": the gate sees each read, to log it. "gated": no mount can
# tell hidden names from others, so the gate opens everything.
Reads = Literal["unwatched", "watched", "gated"]

# Files that pinfold shows to the tree. The gate refuses every change under /dev.
PUBLISHED = b"/dev/.pinfold"
# A closed name that a way shows is a link to its own path beneath this. See namespaces/tripwires.py.
WIRES = PUBLISHED + b"/closed-names"
DEVICES = tuple(b"/dev/" + name for name in (b"null", b"zero", b"full", b"random", b"urandom", b"tty"))
_NO_DEVICES = {b"shm", b"pts", b"ptmx", b"console"}


class Mount(NamedTuple):
    """What the tree finds at `path`.

    That is the `host`'s files, an empty `private` folder, the private `home`, or nothing: a `lid` over what
    a rule hides, or a `closed` one over what no rule lists.
    """

    path: bytes
    kind: Literal["host", "private", "home", "lid", "closed"]
    writable: bool = False


class Layout(NamedTuple):
    """What the kernel enforces by itself. During a run only its mounts can change, and only to show more.

    The first of the `mounts` is the root, and each comes after those above it. `devices` are what /dev holds.
    Landlock lets the tree start programs beneath `runnable`.

    A `loose` mount is of a writable file, or of a path that does not exist yet, in a folder that the tree may
    not see. The gate makes and removes such a name on the host, and then has the mount renewed.
    """

    mounts: tuple[Mount, ...]
    devices: tuple[bytes, ...]
    runnable: tuple[bytes, ...]
    reads: Reads
    # Whether the wall keeps devices and host processes from an `open` that continues.
    bounds_opens: bool = True
    # The folder that the mount of the kind "home" shows, if there is one.
    home: bytes = b""
    links: tuple[Link, ...] = ()
    loose: tuple[bytes, ...] = ()
    # The supervisor's files for the tree. Its programs run, and its socket is reached, under any policy.
    published: bytes = PUBLISHED

    def mount_of(self, path: bytes) -> Mount:
        return _nearest(self.mounts, path)

    def ways(self) -> list[bytes]:
        """The closed folders that lead to a mount or a link, each after those above it."""
        ends = [*(it.path for it in self.mounts), *(it.path for it in self.links)]
        found = {folder for path in ends for folder in folders_above(path)}
        # Programs look for the sockets of optional services in /run, and must be told where there is none.
        return sorted(it for it in found | {b"/run"} if self.mount_of(it).kind == "closed")

    def enforces(self, wanted: "Layout") -> bool:
        """Whether a sandbox built to this layout serves a policy that was planned as `wanted`."""
        for path in {mount.path for mount in (*self.mounts, *wanted.mounts)}:
            have, want = self.mount_of(path), wanted.mount_of(path)
            gate_hides = self.reads == "gated" and have.kind == "host" and want.kind in ("lid", "closed")
            both_shut = have.kind in ("lid", "closed") and want.kind in ("lid", "closed")
            if (have.kind != want.kind and not gate_hides and not both_shut) or want.writable > have.writable:
                return False
        is_same = (self.devices, self.runnable) == (wanted.devices, wanted.runnable)
        return is_same and self.reads in ("gated", wanted.reads)


def folders_above(path: bytes) -> Iterator[bytes]:
    """From the parent of an absolute path up to the root."""
    while path != (path := path.rpartition(b"/")[0] or b"/"):
        yield path


def in_view(covers: Sequence[Cover], files: FilePolicy, layout: Layout) -> tuple[Cover, ...]:
    """A cover for each path at which the tree could find a covered file: its own, and second mounts'."""
    return tuple(
        cover._replace(path=name)
        for cover in covers
        for name in (cover.path, *sorted(other_names(files.aliases, cover.path)))
        if layout.mount_of(name).kind == "host"
    )


def _nearest(mounts: Sequence[Mount], path: bytes) -> Mount:
    for mount in reversed(mounts):
        if path.startswith(mount.path) and globs.within(path, mount.path):
            return mount
    return mounts[0]


def _bases(rules: Iterable[PathRule], *kinds: Kind) -> set[tuple[bytes, bool]]:
    """For each rule of these kinds, its path up to the first wildcard, and whether it has no wildcard."""
    return {globs.base(rule.pattern) for rule in rules if rule.kind in kinds}


def _under_every_name(files: FilePolicy, paths: Iterable[bytes]) -> set[bytes]:
    return {name for path in paths for name in (path, *other_names(files.aliases, path))}


def _existing_folder(path: bytes) -> bytes:
    """A file is replaced, and a missing path is made, through the folder above it."""
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path


def _is_hidden(files: FilePolicy, path: bytes) -> bool:
    """Whether a rule denies reading, as opposed to none allowing it."""
    verdict = files.decide("read", path)
    return verdict.action == "deny" and verdict != files.defaults["read"]


def _is_unlisted(files: FilePolicy, path: bytes) -> bool:
    verdict = files.decide("read", path)
    return verdict.action == "deny" and verdict == files.defaults["read"]


def _writable_roots(files: FilePolicy) -> tuple[set[bytes], set[bytes]]:
    """The paths to mount writable, and the loose ones among them.

    They cover more than the rules allow, and the gate refuses the rest.
    """
    if files.mode == "permissive":
        return {b"/"}, set()
    listed = {
        path
        for path, literal in _bases(files.rules, "write", "ask_write")
        if not globs.within(path, b"/dev") or globs.within(path, b"/dev/shm")
        if not (literal and files.decide("write", path).action == "deny" and _is_hidden(files, path))
        if literal or not _is_question_anywhere(files, path)
    }
    loose = {it for it in listed if not os.path.isdir(it) and _is_unlisted(files, _existing_folder(it))}
    roots = {*map(_existing_folder, listed - loose), *loose}
    return roots, {it for it in loose if loose.isdisjoint(folders_above(it))}


def _is_question_anywhere(files: FilePolicy, base: bytes) -> bool:
    """Whether only questions such as `**/.env` start here. They bring nothing more into view."""
    grants = _bases(files.rules, "read", "write", "run")
    return base == b"/" and (base, False) not in grants and _is_unlisted(files, base)


def _wide_roots(files: FilePolicy) -> set[bytes]:
    """The unlisted folders in which a wildcard opens something. Each is shown whole, so reads are gated."""
    bases = _bases(files.rules, "read", "write", "run", "ask_read", "ask_write")
    found = {path for path, literal in bases if not literal and _is_unlisted(files, path)}
    return {path for path in found if not _is_question_anywhere(files, path)}


def _closed(policy: Policy, wide: set[bytes]) -> set[bytes]:
    """The paths at which the host's unlisted files could come into view."""
    files = policy.files
    candidates = {*files.shared, *(name.path for names in files.aliases for name in names)}
    candidates |= _under_every_name(files, [path for path, _ in _bases(files.rules, "unlisted")])
    if _is_unlisted(files, b"/"):
        candidates |= {b"/" + name for name in os.listdir(b"/")}
    return {
        path
        for path in candidates - {b"/"}
        if _is_unlisted(files, path) and not os.path.islink(path)
        if not any(globs.within(path, root) for root in wide)
    }


def _lids(files: FilePolicy, writable: set[bytes]) -> tuple[set[bytes], bool]:
    """The hidden paths that a mount can cover, and whether those are all.

    If they are not, reads must be gated. That is so for a pattern or a question; for a path in the workspace,
    where a checkout or an editor would replace the file and so remove its lid; and for a folder with a grant
    inside it that no mount can show.
    """
    hidden = _bases([*files.rules, *(rule for veto in files.vetoes for rule in veto)], "deny_read")
    asked = _bases(files.rules, "ask_read")
    complete = not asked and all(literal for _, literal in hidden)
    # A mount shows through a lid only what exists now, and cannot be replaced by a rename.
    openings = [
        path
        for path, literal in _bases(files.rules, "read", "write", "run", "ask_read")
        if (not literal or (path, literal) in asked) or not (os.path.lexists(path) or _is_hidden(files, path))
    ]
    reopening = _under_every_name(files, [*openings, *(it for it in writable if _is_hidden(files, it))])
    candidates = _under_every_name(files, [*(path for path, literal in hidden if literal), *files.private])
    # A mount of something inside a hidden folder is hidden, though no rule's path leads to it.
    candidates |= {name.path for names in files.aliases for name in names}
    lids = set()
    for path in (path for path in candidates if _is_hidden(files, path)):
        in_workspace = globs.within(path, files.workspace)
        reopened = any(globs.within(other, path) for other in reopening)
        if in_workspace or (reopened and os.path.lexists(path)):
            complete = False
        elif os.path.exists(path) and not os.path.islink(path):
            lids.add(path)
    # A lid covers one spelling of a name, and on NTFS or a folder shared from a Mac, .NPMRC is .npmrc too.
    loose = tuple(it.point.rstrip(b"/") + b"/" for it in mount_table.read() if spelling.is_loose(it.type))
    return lids, complete and not any(lid.startswith(loose) for lid in lids)


def _mounts(
    policy: Policy, shown: set[bytes], writable: set[bytes], hiding: dict[bytes, Mount], loose: set[bytes]
) -> tuple[Mount, ...]:
    """A mount at each path that must look different from the folder above it."""
    files = policy.files
    sockets = {rule.path for rule in policy.sockets}
    mounts = [Mount(b"/", "host", b"/" in writable), Mount(b"/sys", "host")]
    for path in sorted(shown | sockets | hiding.keys() | set(files.private)):
        above = _nearest(mounts, path)
        if path in files.private:
            wanted = Mount(path, "private", writable=True)
        elif path in hiding and path not in sockets:
            wanted = hiding[path]
        else:
            wanted = Mount(path, "host", any(globs.within(path, root) for root in writable))
        special = globs.within(path, b"/proc") or globs.within(path, b"/sys") or path == b"/dev"
        inside_dev = globs.within(path, b"/dev") and not globs.within(path, b"/dev/shm")
        if (special and wanted.kind != "lid") or inside_dev or os.path.islink(path):
            continue
        if wanted.kind in ("lid", "closed") and above.kind in ("lid", "closed"):
            continue
        if above.kind == "home":
            assert policy.home
            if wanted.kind in ("lid", "closed") and path not in policy.home.shown:
                continue
            # Only dot-names are private. A way through any other starts with a closed folder of its own.
            top = above.path + b"/" + path[len(above.path) + 1 :].partition(b"/")[0]
            if top != path and not top.startswith(above.path + b"/."):
                mounts.append(Mount(top, "closed"))
        # A lid at the top of a shared folder needs that folder's name in the private one.
        is_needed = wanted[1:] != above[1:] or path == b"/dev/shm" or wanted.kind == "private"
        if is_needed and (path in loose or os.path.exists(path)):
            mounts.append(wanted)
    return tuple(mounts)


def _with_ways_to_links(mounts: Sequence[Mount], links: Iterable[Link]) -> tuple[Mount, ...]:
    found = list(mounts)
    for link in links:
        if (above := _nearest(found, link.path)).kind == "home":
            name, slash, _ = link.path[len(above.path) + 1 :].partition(b"/")
            if slash and not name.startswith(b"."):
                found.append(Mount(above.path + b"/" + name, "closed"))
    return tuple(found)


def _runnable(files: FilePolicy) -> tuple[bytes, ...]:
    """The paths beneath which Landlock lets programs start. It knows no wildcards."""
    if files.defaults["run"].action == "allow":
        return (b"/",)
    paths = {path for path, literal in _bases(files.rules, "run") if literal}
    paths = {path for path in paths if files.decide("run", path).action == "allow"}
    return (b"/",) if b"/" in paths else tuple(sorted(paths))


def opened(files: FilePolicy) -> tuple[bytes, ...]:
    """The paths beneath which lies all that the tree may read, as far as they exist."""
    if not _is_unlisted(files, b"/"):
        return (b"/",)
    bases = _bases(files.rules, "read", "write", "run", "ask_read")
    paths = {path for path, literal in bases if literal or not _is_question_anywhere(files, path)}
    return tuple(sorted(filter(os.path.exists, paths)))


def _listed_devices(files: FilePolicy) -> list[bytes]:
    """The device nodes that `write` rules cover. One for all of /dev opens none."""
    patterns = (it.pattern for it in files.rules if it.kind == "write" and it.pattern.startswith(b"/dev/"))
    tops = [top for it in patterns for top in globs.parse(it)[1:2] if top.literal != b"shm"]
    if not (names := [top.expression or re.escape(top.text) for top in tops if top.fragment or top.literal]):
        return []
    found = []
    for name in set(filter(re.compile(b"|".join(names)).fullmatch, os.listdir(b"/dev"))) - _NO_DEVICES:
        path = b"/dev/" + name
        below = () if os.path.islink(path) else os.walk(path)
        found += [path, *(folder + b"/" + it for folder, _, inside in below for it in inside)]
    return sorted(
        path
        for path in set(found) - set(DEVICES)
        if os.path.exists(path) and not (os.path.isdir(path) or os.path.islink(path))
        if files.decide("write", path).action == "allow"
    )


def plan(policy: Policy, is_mounted: bool = False) -> Layout:
    """The mounts, devices and kind of reads that carry out a policy.

    Looks at the filesystem to see which paths exist, and changes nothing. Unless `is_mounted`, the mounts
    will not be made, and the private home stays where it is.
    """
    files, home = policy.files, policy.home
    writable, loose = _writable_roots(files)
    lids, lids_suffice = _lids(files, writable)
    wide = _wide_roots(files)
    hiding = {path: Mount(path, "closed") for path in _closed(policy, wide)}
    hiding |= {path: Mount(path, "lid") for path in lids}
    granted = {path for path, literal in _bases(files.rules, "read", "write", "run", "ask_read") if literal}
    # What shows through a lid does so under each of its names.
    beneath = {it for it in _under_every_name(files, granted) if any(globs.within(it, lid) for lid in lids)}
    listed = {it for it in granted | beneath | set(files.shared) if not _is_unlisted(files, it)}
    shown = {path for path in listed | writable | wide if not _is_hidden(files, path)}
    # A wildcard that starts at HOME, or above it, needs the real folder at that path.
    if not (is_mounted and home) or any(globs.within(home.real, root) for root in shown):
        home = None
    else:
        hiding[home.real] = Mount(home.real, "home", writable=True)
        shown.discard(home.folder)
    mounts = _mounts(policy, shown, writable, hiding, loose)
    links = tuple(it for it in policy.links if _nearest(mounts, it.path).kind != "host")
    mounts = _with_ways_to_links(mounts, links)
    watched = files.mode == "strict" or policy.audit_reads or policy.watch_reads
    return Layout(
        mounts=mounts,
        devices=(*DEVICES, *_listed_devices(files)),
        runnable=_runnable(files),
        reads="gated" if wide or not lids_suffice else "watched" if watched else "unwatched",
        home=home.folder if home else b"",
        links=links,
        loose=tuple(sorted(loose)),
    )
