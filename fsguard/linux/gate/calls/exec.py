"""`exec`. The gate cannot perform it, so it continues: a racing thread can evade a command rule.

Where programs may lie is enforced by Landlock as well.
"""

import errno
import hashlib
import os
import stat
import struct
import time

from fsguard.linux.gate.call import PAGE, Disposition, Outcome, TrappedCall
from fsguard.linux.gate.enforcer import Enforcer
from fsguard.linux.gate.resolver import PathResolver, Place
from fsguard.linux.kernel.libc import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, fail
from fsguard.rules import launches
from fsguard.rules.policy import UNEXAMINED
from fsguard.rules.verdict import Verdict, built_in, strictest

# The kernel's limits for one argument, and for all of them (three quarters of _STK_LIM).
_MAX_ARG_STRLEN, _ARGUMENT_BYTES = 32 * PAGE, 6 << 20
_LOGGED_ARGUMENTS = 256
# File times come from this clock.
_CLOCK_REALTIME_COARSE = 5
_IN_MEMORY = b"/memfd:"
_TOO_LATE = built_in(
    "needs a restart", "a program can start only from a path that was open when the run began"
)
_SEARCH_SECONDS, _MOST_DOUBTED = 1.0, 64
# These only print a path, or change what is there, which the gate sees for itself.
_READ_NO_OPERAND = (
    *(b"basename", b"dirname", b"echo", b"printf", b"test", b"[", b"true", b"env", b"timeout", b"xargs"),
    *(b"chmod", b"chown", b"ln", b"mkdir", b"mktemp", b"mv", b"rm", b"rmdir", b"tee", b"touch", b"truncate"),
)


def operands_read(program: bytes, words: list[bytes]) -> list[bytes]:
    """The arguments that a program may be expected to open for reading."""
    name = os.path.basename(program)
    if name in _READ_NO_OPERAND:
        return []
    if name in (b"cp", b"install", b"rsync"):
        return words[:-1]
    return [
        it for before, it in zip([b"", *words], words, strict=False) if before not in (b"-o", b"--output")
    ]


class _TreeProgramReader:
    """Reads programs and their interpreters as the caller sees them, for the command rules to match on."""

    def __init__(self, call: TrappedCall, resolver: PathResolver, started: int, program: Place) -> None:
        self._call = call
        self._resolver = resolver
        self._started = started
        # The program itself may have no name to open it by.
        self._pinned = {program.path or _IN_MEMORY: program.pin()}

    def resolve(self, path: bytes) -> bytes | None:
        try:
            with self._resolver.locate(self._call, AT_FDCWD, path, follow=True) as place:
                return place.path if place.status else None
        except OSError:
            return None

    def read_link(self, path: bytes) -> bytes | None:
        try:
            with self._resolver.locate(self._call, AT_FDCWD, path, follow=False) as place:
                return os.readlink(place.name, dir_fd=place.descriptor)
        except OSError:
            return None

    def head(self, real_path: bytes) -> bytes:
        try:
            with open(self._open(real_path), "rb", buffering=0) as file:
                return file.read(launches.HEAD_SIZE)
        except OSError:
            return b""

    def digest(self, real_path: bytes) -> str | None:
        try:
            with open(self._open(real_path), "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            return None

    def written(self, real_path: bytes) -> bool:
        """Whether the file has changed during this run, by its ctime, which no process can set back."""
        try:
            return os.stat(self._spelling(real_path)).st_ctime_ns >= self._started
        except OSError:
            return False

    def _spelling(self, real_path: bytes) -> bytes:
        # A relative path would start in the gate's own folder.
        return self._pinned.get(real_path) or (
            real_path if real_path.startswith(b"/") else fail(errno.ENOENT)
        )

    def _open(self, real_path: bytes) -> int:
        if not os.path.isfile(self._spelling(real_path)):
            fail(errno.EACCES)
        return os.open(self._spelling(real_path), os.O_RDONLY | os.O_NONBLOCK)


def _arguments(call: TrappedCall, address: int) -> list[bytes]:
    words: list[bytes] = []
    size = 0
    while address:
        table = call.memory(address, max(8, (PAGE - address % PAGE) // 8 * 8))
        for (pointer,) in struct.iter_unpack("Q", table):
            if not pointer:
                return words
            words.append(call.string(pointer, _MAX_ARG_STRLEN, errno.E2BIG))
            size += len(words[-1]) + 9
            if size > _ARGUMENT_BYTES:
                fail(errno.E2BIG)
        address += len(table)
    return words


class Programs:
    """Judges an exec by the command rules, and by where the program and its interpreters lie."""

    def __init__(self, resolver: PathResolver, enforcer: Enforcer) -> None:
        self._resolver = resolver
        self._enforcer = enforcer
        self._started = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
        self._runnable = tuple(it.rstrip(b"/") + b"/" for it in enforcer.layout.runnable)
        self._doubted: dict[tuple[int, bytes, int], TrappedCall] = {}

    def execute(self, call: TrappedCall, folder: int, address: int, argv: int, flags: int) -> Outcome:
        """Judges an exec by the read and command rules. If they allow it, the kernel performs it."""
        enforcer, called = self._enforcer, call.string(address)
        for file in enforcer.hooks.uncovered():
            enforcer.check(call, "read", file, UNEXAMINED)
        with (
            self._resolver.descriptor(call, folder)
            if not called and flags & AT_EMPTY_PATH
            else self._resolver.locate(call, folder, called, not flags & AT_SYMLINK_NOFOLLOW)
        ) as place:
            place.existing()
            if place.type != stat.S_IFREG:
                fail(errno.ELOOP if place.type == stat.S_IFLNK else errno.EACCES)
            arguments = _arguments(call, argv)
            path, shown = place.path or _IN_MEMORY, tuple(map(os.fsdecode, arguments[:_LOGGED_ARGUMENTS]))
            enforcer.check(call, "read", path, enforcer.on_read(place))
            inspector = _TreeProgramReader(call, self._resolver, self._started, place)
            verdict = self._judge(call, called or path, path, arguments, inspector)
        if verdict.action != "allow":
            self._refuse_repeat(call, path, arguments)
        enforcer.check(call, "exec", path, verdict, shown)
        enforcer.note(call, "exec", path, verdict, shown)
        # pinfold's own programs open no key that they are given. Python gets its script as the third word.
        if enforcer.layout.published not in map(os.path.dirname, (path, *arguments[2:3])):
            self._foretell_refusals(call, operands_read(path, arguments[1:_LOGGED_ARGUMENTS]), shown)
        enforcer.chains.forget(call.thread)
        return Disposition.CONTINUE

    def _foretell_refusals(self, call: TrappedCall, words: list[bytes], shown: tuple[str, ...]) -> None:
        """Logs each closed path that the command names. The kernel will refuse it, and tell no one."""
        enforcer = self._enforcer
        for path in enforcer.hooks.unseen_refusals(words, lambda: self._resolver.real_path(call, b".")):
            verdict = enforcer.policy.files.decide("read", path)
            reason = "; ".join(filter(None, [verdict.reason, "the command's arguments name it"]))
            enforcer.record_refusal(call, "read", path, verdict._replace(reason=reason), shown)

    def _refuse_repeat(self, call: TrappedCall, path: bytes, arguments: list[bytes]) -> None:
        """Refuses again, with no second record or question, what this thread was refused a moment ago.

        A search of PATH goes on after EACCES, and may find the program again: /bin is often /usr/bin.
        """
        key = (call.thread, path, hash(tuple(arguments)))
        if key in self._doubted and time.monotonic() - self._doubted[key].refused < _SEARCH_SECONDS:
            fail(errno.EACCES)
        if len(self._doubted) >= _MOST_DOUBTED:
            del self._doubted[next(iter(self._doubted))]
        self._doubted[key] = call

    def _judge(
        self,
        call: TrappedCall,
        called: bytes,
        path: bytes,
        arguments: list[bytes],
        inspector: _TreeProgramReader,
    ) -> Verdict:
        policy = self._enforcer.policy
        invocations = launches.describe(called, path, arguments, inspector, policy.commands.needs_digest)
        published = self._enforcer.layout.published
        paths = [
            it.path for it in invocations if it.path[:1] == b"/" and os.path.dirname(it.path) != published
        ]
        # The kernel opens an interpreter by itself.
        for program in (it.path for it in invocations[1:] if it.path in paths and os.path.isfile(it.path)):
            self._enforcer.check(call, "read", program, policy.files.decide("read", program))
        locations = [policy.files.decide("run", it) for it in paths]
        late = (it for it in paths if not (it + b"/").startswith(self._runnable) and os.path.isfile(it))
        locations += (_TOO_LATE for _ in late)
        return strictest(launches.judge(policy.commands, invocations), *locations)
