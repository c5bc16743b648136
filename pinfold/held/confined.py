"""Runs git on objects that a sandbox has written, with the right to read them and hardly any other.

Git works in an empty repository of ours that borrows only that folder of objects. So it sees none of the
workspace's config, refs, grafts or replacements, and has no remote to fetch from.
"""

import contextlib
import errno
import functools
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pinfold import places
from pinfold.atomic import write_atomically
from pinfold.policy.compile.git import object_folders

SECONDS = 20
# Git streams a blob that is over the threshold, which must therefore lie below what it may allocate.
_LARGEST_ALLOCATION = "256m"
_CONFIG = """\
[core]
repositoryformatversion = 1
bare = true
bigFileThreshold = 128m
[extensions]
objectformat = %s
"""
# Ends its process group when its input ends, as it does if the supervisor is killed.
_GROUP_LEADER = ("/bin/sh", "-c", "read _; kill -s KILL 0")
# Has the real git tell its process id, and wait.
_SHOW_YOURSELF = ("-c", "alias.pinfold-pid=!echo $PPID; read _", "pinfold-pid")
_Process = subprocess.Popen[bytes]


class _Installation(NamedTuple):
    """The real program behind any wrapper, with the paths and variables that it needs in order to load."""

    program: str
    code: Sequence[str]
    variables: dict[str, str]


def empty_repository(scratch: str, algorithm: str) -> str:
    folder = os.path.join(os.path.realpath(scratch), algorithm)
    places.make_private(f"{folder}/refs")
    config = _CONFIG % algorithm
    for name, text in (("config", config), ("HEAD", "ref: refs/heads/none\n")):
        write_atomically(f"{folder}/{name}", text.encode(), sync=False)  # Another run may be reading it.
    return folder


@contextlib.contextmanager
def _starting_threads() -> Iterator[None]:
    """Makes a thread that cannot start an OSError, as a process that cannot is."""
    try:
        yield
    except RuntimeError as error:
        raise OSError(errno.EAGAIN, str(error)) from None


@contextlib.contextmanager
def _bounded(start: Callable[..., _Process], seconds: float, **options: Any) -> Iterator[_Process]:
    """A process that ends, with all that it has started, when the time is up or the block is left."""
    null, options = subprocess.DEVNULL, {"cwd": "/", "env": {}, **options}
    with subprocess.Popen(
        _GROUP_LEADER, 0, stdin=subprocess.PIPE, stdout=null, stderr=null, cwd="/", env={}, process_group=0
    ) as leader:
        assert leader.stdin
        with open(os.devnull, "r+b", 0) as nothing, _starting_threads():
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), nothing)
            process = start(process_group=leader.pid, **streams | options)
        timer = threading.Timer(seconds, leader.stdin.close)
        timer.daemon = True
        with process, leader.stdin:
            with _starting_threads():
                timer.start()
            try:
                yield process
            finally:
                timer.cancel()


@contextlib.contextmanager
def _asked(git: str, words: Sequence[str]) -> Iterator[str]:
    """The first line that git prints, while it still runs. It has no repository, and is not confined."""
    start: Callable[..., Any] = functools.partial(subprocess.Popen, [git, *words])
    pipe, variables = subprocess.PIPE, {"GIT_DIR": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    with _bounded(start, SECONDS, stdin=pipe, stdout=pipe, env=variables) as process:
        assert process.stdout
        yield os.fsdecode(process.stdout.readline().removesuffix(b"\n"))


def _as_it_runs(git: str) -> _Installation:
    """On Linux: exactly the files that a running git has loaded, wherever a package manager keeps them."""
    with _asked(git, _SHOW_YOURSELF) as pid, open(f"/proc/{int(pid)}/maps", "rb") as maps:
        code = re.findall(rb"(?m)^\S+ ..x. \S+ \S+ \S+ +(/.*)", maps.read())
        with open(f"/proc/{pid}/environ", "rb") as environ:
            given = re.findall(r"(?:^|\0)(LD_LIBRARY_PATH)=([^\0]*)", os.fsdecode(environ.read()))
        return _Installation(os.readlink(f"/proc/{pid}/exe"), [*map(os.fsdecode, code)], dict(given))


def _as_it_lies(git: str) -> _Installation:
    """On a Mac: the copy among git's own programs, with its prefix's libraries, or Homebrew's or Nix's."""
    with _asked(git, ["--exec-path"]) as folder:
        is_there = os.path.isabs(folder) and os.path.isfile(f"{folder}/git")
    program = os.path.realpath(f"{folder}/git") if is_there else git
    prefix = re.sub(r"(/libexec/git-core|/lib/git-core|/bin)?/[^/]*$", "", program)
    store = re.findall(r"^.*?/Cellar(?=/)|^/nix/store(?=/)", program)
    code = filter(os.path.exists, (program, f"{prefix}/lib", f"{prefix}/share/git-core", *store))
    return _Installation(program, [*map(os.path.realpath, code)], {})


@functools.cache
def _installation(git: str, *spares: str) -> _Installation:
    """That of the first git that starts. A wrapper may not, since it gets none of the user's variables."""
    try:
        return _as_it_lies(git) if sys.platform == "darwin" else _as_it_runs(git)
    except (OSError, ValueError):
        if not spares:
            raise
    return _installation(*spares)


class ConfinedGit(NamedTuple):
    """The git at `path`, or else the first of the `spares` that starts.

    `may_read` tells whether the tree may read a folder, given its real path.
    """

    path: str
    may_read: Callable[[str], bool]
    spares: Sequence[str] = ()

    def started(
        self, words: Sequence[str], repository: str, objects: str, seconds: float, view: str = ""
    ) -> contextlib.AbstractContextManager[_Process]:
        """One command in an empty `repository`, for `seconds` at most. Raises OSError or ValueError.

        Only `cat-file` has pipes. Git may be shown a `view` in the repository, with links into `objects`.
        """
        if sys.platform == "darwin":
            from fsguard.macos.confinement import start_confined
        else:
            from fsguard.linux.confinement import start_confined

        if not all(map(os.path.exists, _installation(self.path, *self.spares).code)):
            _installation.cache_clear()  # An upgrade has replaced a library.
        program, code, variables = _installation(self.path, *self.spares)
        readable = [repository, *object_folders(objects, self.may_read)]
        start = functools.partial(start_confined, program, ["git", *words], code, readable)
        variables = variables | {"GIT_DIR": repository, "GIT_OBJECT_DIRECTORY": view or objects}
        variables |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ALLOC_LIMIT": _LARGEST_ALLOCATION}
        pipes = dict.fromkeys(("stdin", "stdout") if words[0] == "cat-file" else (), subprocess.PIPE)
        return _bounded(start, seconds, cwd=repository, env=variables, **pipes)
