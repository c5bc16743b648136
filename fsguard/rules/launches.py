"""What one exec starts: the program, and those that it stands for.

A script starts its interpreter, `ld.so PROGRAM` its program and `busybox NAME` an applet, all without a
second exec that a gate could see.
"""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from fsguard.rules.commands import UNLISTED, CommandPolicy, Invocation
from fsguard.rules.verdict import Verdict, strictest

HEAD_SIZE = 256  # Linux reads this much of a `#!` line.
_MOST_LINKS = 40
# Linux gives up with ELOOP after five nested interpreters; a loader and an applet can follow them.
_MOST_PROGRAMS = 8

_INTERPRETER_LINE = re.compile(rb"#![ \t]*([^ \t\n\0]+)[ \t]*([^\n\0]*)")
_LOADER = re.compile(rb"ld(64)?(-[\w.-]+)?\.so(\.\d+)*")
_LOADER_OPTIONS_WITH_VALUES = (
    *(b"--argv0", b"--audit", b"--glibc-hwcaps-mask", b"--glibc-hwcaps-prepend"),
    *(b"--inhibit-rpath", b"--library-path", b"--preload"),
)
_MULTI_CALL = (b"busybox", b"toybox", b"coreutils")


class ProgramReader(Protocol):
    """The file system as the process that calls exec sees it. Relative paths start at its folder."""

    def resolve(self, path: bytes) -> bytes | None:
        """The absolute path with every link resolved, or None where there is no such file."""

    def read_link(self, path: bytes) -> bytes | None:
        """The text of the symbolic link at `path`, or None where it is no link."""

    def head(self, real_path: bytes) -> bytes:
        """The first `HEAD_SIZE` bytes; none for a file that is unreadable or not a regular one."""

    def digest(self, real_path: bytes) -> str | None:
        """The SHA-256 in lower-case hexadecimal. None, for a file that cannot be read, brings a denial."""

    def written(self, real_path: bytes) -> bool:
        """Whether the file was made or changed during this run."""


class _Launch(NamedTuple):
    """One program of an exec: the path by which it was called, its real path and its argv."""

    called_path: bytes
    real_path: bytes
    argv: Sequence[bytes]


def _names(launch: _Launch, inspect: ProgramReader) -> tuple[str, ...]:
    """Every name that the program goes by: that of each symbolic link on the way, and its file's."""
    paths = [launch.called_path]
    while paths[-1] != launch.real_path and len(paths) <= _MOST_LINKS:
        target = inspect.read_link(paths[-1])
        if target is None:
            break
        paths.append(os.path.join(os.path.dirname(paths[-1]), target))
    folder, name = os.path.split(launch.real_path)
    # `nc.openbsd` is also `nc`, where `nc` leads to it or to a variant. `shutdown.sh` is not `shutdown`.
    if stem := name.rpartition(b".")[0]:
        chosen = inspect.resolve(os.path.join(folder, stem))
        if chosen and os.path.basename(chosen).startswith(stem + b"."):
            paths.append(stem)
    return tuple(dict.fromkeys(os.fsdecode(os.path.basename(path)) for path in [*paths, name]))


def _claimed_name(argv: Sequence[bytes]) -> bytes:
    # A leading dash marks a login shell, and busybox drops it before it picks an applet.
    return os.path.basename(argv[0].removeprefix(b"-")) if argv else b""


def _loaded_program(arguments: Sequence[bytes]) -> tuple[bytes, list[bytes]] | None:
    words = iter(arguments)
    values: dict[bytes, bytes] = {}
    for word in words:
        if word in (b"--list", b"--verify"):
            break
        if word in _LOADER_OPTIONS_WITH_VALUES:
            values[word] = next(words, b"")
        elif not word.startswith(b"--"):
            return word, [values.get(b"--argv0", word), *words]
    return None


def _successor(launch: _Launch, inspect: ProgramReader) -> _Launch | None:
    """The program that this one starts without another exec: an interpreter, a loader's, or an applet."""
    arguments = launch.argv[1:]
    if line := _INTERPRETER_LINE.match(inspect.head(launch.real_path)):
        interpreter, option = line[1], line[2].rstrip(b" \t")
        argv = [interpreter, *filter(None, [option]), launch.called_path, *arguments]
        return _Launch(interpreter, inspect.resolve(interpreter) or interpreter, argv)
    is_loader = any(_LOADER.fullmatch(os.path.basename(path)) for path in launch[:2])
    if is_loader and (loaded := _loaded_program(arguments)):
        program, argv = loaded
        return _Launch(program, inspect.resolve(program) or program, argv)
    if _claimed_name(launch.argv).startswith(_MULTI_CALL):
        # `busybox busybox nc` works too, at any length.
        argv = list(
            itertools.dropwhile(lambda word: _claimed_name([word]).startswith(_MULTI_CALL), arguments)
        )
        if argv:
            applet = os.path.basename(argv[0].removeprefix(b"--coreutils-prog="))
            return _Launch(applet, launch.real_path, [applet, *argv[1:]])
    return None


def describe(
    called_path: bytes,
    real_path: bytes,
    arguments: Sequence[bytes],
    inspect: ProgramReader,
    with_digest: bool = False,
) -> tuple[Invocation, ...]:
    """The programs that this exec starts, outermost first.

    `arguments` is the whole argv, argv[0] included. Pass the policy's `needs_digest` as `with_digest`.
    """
    invocations: list[Invocation] = []
    launch: _Launch | None = _Launch(called_path, real_path, arguments)
    while launch and len(invocations) < _MOST_PROGRAMS:
        invocations.append(
            Invocation(
                _names(launch, inspect),
                launch.real_path,
                tuple(map(os.fsdecode, launch.argv[1:])),
                os.fsdecode(_claimed_name(launch.argv)),
                inspect.digest(launch.real_path) if with_digest else None,
                inspect.written(launch.real_path),
            )
        )
        launch = _successor(launch, inspect)
    return tuple(invocations)


def judge(policy: CommandPolicy, invocations: Iterable[Invocation]) -> Verdict:
    """The strictest verdict on the programs of one exec."""
    return strictest(*map(policy.decide, invocations), UNLISTED)
