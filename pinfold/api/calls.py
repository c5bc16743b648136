"""What the blocking and the asyncio sandbox share. Nothing here waits for a command."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import IO, Any, AnyStr, Literal, TypedDict, Unpack

from pinfold.api.link import AskResponse, SupervisorLink
from pinfold.api.messages import (
    Check,
    Checked,
    Ended,
    ExactGrants,
    FileChange,
    Grants,
    Kill,
    Open,
    Path,
    SignalCall,
    Spawn,
)
from pinfold.errors import PinfoldError
from pinfold.log.record import Record
from pinfold.policy.keys import TARGET_KINDS
from pinfold.policy.options import Options, read_srt_file
from pinfold.run.approval.broker import Question

Arguments = Sequence[Path]
Redirection = int | IO[Any] | None
CheckKind = Literal["host", "read", "write", "exec", "http", "push"]

MOST_OUTPUT = 64 << 20
PIECE = 1 << 16


class SandboxOptions(TypedDict, total=False):
    """The keyword arguments of `Sandbox`. docs/api.md describes them."""

    settings: Path
    cwd: Path
    environ: Mapping[str, str]
    mode: Literal["strict", "compat", "permissive"]
    presets: Sequence[str]
    allow_hosts: Sequence[str]
    allow_read: Sequence[Path]
    allow_write: Sequence[Path]
    accept_losses: Sequence[str]
    snapshot: bool


class CallOptions(TypedDict, total=False):
    """The keyword arguments of `spawn`."""

    task: str | None
    cwd: Path | None
    env: Mapping[str, str] | None
    grants: Grants | None
    stdin: Redirection
    stdout: Redirection
    stderr: Redirection


class RunOptions(CallOptions, total=False):
    """The keyword arguments of `run`."""

    input: str | bytes | None
    capture_output: bool
    timeout: float | None
    check: bool
    max_output: int


class Result(subprocess.CompletedProcess[AnyStr]):
    """What `run` returns.

    `wall` names what confined the command. `truncated` says that an output passed `max_output`.
    """

    task: str
    wall: str
    denials: tuple[Record, ...]
    changes: tuple[FileChange, ...] | None
    truncated: bool


def _refuse_unknown(given: Mapping[str, object], known: Mapping[str, object]) -> None:
    if unknown := sorted(given.keys() - known.keys()):
        raise TypeError(f"there is no option `{unknown[0]}`. The options are: {', '.join(known)}.")


def _texts(name: str, values: Sequence[Path]) -> tuple[str, ...]:
    if isinstance(values, str | bytes | os.PathLike):
        raise TypeError(f"{name} must be a list, as in [{values!r}]. No shell splits it.")
    return tuple(map(os.fsdecode, values))


class Output:
    """What a command wrote, up to a size. The rest is read and dropped, so that the command can go on."""

    def __init__(self, room: int) -> None:
        self.data, self.truncated, self._room = bytearray(), False, room

    def add(self, piece: bytes) -> None:
        kept = piece[: self._room - len(self.data)]
        self.data += kept
        self.truncated |= len(kept) < len(piece)


class ApiCall:
    """One command. `pipes` are the host's ends of its stdin, stdout and stderr, where PIPE was asked for."""

    def __init__(
        self, link: SupervisorLink, arguments: tuple[str, ...], folder: str, options: CallOptions
    ) -> None:
        self.arguments, self.task = arguments, options.get("task") or f"call-{os.urandom(6).hex()}"
        self.link = link
        self.pipes: list[IO[bytes] | None] = [None, None, None]
        variables = {os.fsdecode(name): os.fsdecode(it) for name, it in (options.get("env") or {}).items()}
        wishes = (options.get("stdin", subprocess.DEVNULL), options.get("stdout"), options.get("stderr"))
        self.started: Future[object]
        self.ended: Future[Ended]
        with contextlib.ExitStack() as lent, contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close_pipes)
            streams: list[int] = []
            for wish in wishes:
                streams.append(self._stream(wish, streams))
                lent.callback(os.close, streams[-1])
            (self._number, self.started), (ending, self.ended) = link.expect(), link.expect()
            self.started.add_done_callback(lambda start: link.forget(ending) if start.exception() else None)
            link.send(Spawn(self._number, ending, arguments, folder, variables, self.task), streams)
            on_failure.pop_all()

    def close_pipes(self) -> None:
        for pipe in filter(None, self.pipes):
            with contextlib.suppress(BrokenPipeError):
                pipe.close()

    def _stream(self, wish: Redirection, earlier: list[int]) -> int:
        index = len(earlier)
        if wish == subprocess.PIPE:
            reading, writing = os.pipe()
            ours, theirs = (writing, reading) if index == 0 else (reading, writing)
            self.pipes[index] = os.fdopen(ours, "wb" if index == 0 else "rb")
            return theirs
        if wish == subprocess.DEVNULL:
            return os.open(os.devnull, os.O_RDWR)
        if wish == subprocess.STDOUT and index == 2:
            return os.dup(earlier[1])
        return os.dup(index if wish is None else wish if isinstance(wish, int) else wish.fileno())

    def signal(self, number: int) -> None:
        if number not in signal.valid_signals():
            raise ValueError(f"{number} is not a signal")
        self.link.send(SignalCall(self._number, int(number)))

    def kill(self) -> None:
        self.link.send(Kill(self._number))


class Handle:
    """What both kinds of process offer without waiting."""

    def __init__(self, call: ApiCall) -> None:
        self._call = call
        self.args, self.task = list(call.arguments), call.task
        self.wall = call.link.opened.result().wall

    @property
    def returncode(self) -> int | None:
        """None while it runs, and minus the signal's number if one ended it."""
        return self._call.ended.result().status if self._call.ended.done() else None

    @property
    def denials(self) -> tuple[Record, ...]:
        """Empty until it has ended."""
        return self._call.ended.result().denials if self._call.ended.done() else ()

    @property
    def changes(self) -> tuple[FileChange, ...] | None:
        """None until it has ended, and where undo is switched off."""
        return self._call.ended.result().changes if self._call.ended.done() else None

    def send_signal(self, number: int) -> None:
        self._call.signal(number)

    def terminate(self) -> None:
        self._call.signal(signal.SIGTERM)

    def kill(self) -> None:
        """Kill the command, and what it has started."""
        self._call.kill()


class RunCall:
    """One `run`: the options that it spawns with, and the result that it makes of the outputs."""

    def __init__(self, options: RunOptions, text: bool) -> None:
        _refuse_unknown(options, RunOptions.__annotations__)
        self._options, self._text = options, text
        self.timeout, given = options.get("timeout"), options.get("input")
        self.input = given.encode() if isinstance(given, str) else given or b""
        piped = ["stdin"] * (given is not None) + ["stdout", "stderr"] * options.get("capture_output", False)
        if clash := [name for name in piped if options.get(name) is not None]:
            raise ValueError(f"`{clash[0]}` cannot be given with `input` or `capture_output`")
        passed = {name: value for name, value in options.items() if name in CallOptions.__annotations__}
        self.spawning: Any = passed | dict.fromkeys(piped, subprocess.PIPE)
        self.outputs = [Output(options.get("max_output", MOST_OUTPUT)) for _ in ("stdout", "stderr")]

    def expired(self, process: Handle) -> subprocess.TimeoutExpired:
        return subprocess.TimeoutExpired(process.args, self.timeout or 0, *self._captured())

    def result(self, process: Handle, status: int) -> Result[Any]:
        result = Result(process.args, status, *self._captured())
        result.task, result.wall, result.denials = process.task, process.wall, process.denials
        result.changes = process.changes
        result.truncated = any(output.truncated for output in self.outputs)
        if self._options.get("check"):
            result.check_returncode()
        return result

    def _captured(self) -> list[Any]:
        values = (it.data.decode(errors="replace") if self._text else bytes(it.data) for it in self.outputs)
        is_piped = (self.spawning.get(name) == subprocess.PIPE for name in ("stdout", "stderr"))
        return [value if piped else None for value, piped in zip(values, is_piped, strict=True)]


class SandboxBase:
    """The base of both kinds of sandbox: the link to its supervisor, and those of calls that have grants."""

    def __init__(
        self,
        config: Path | None,
        on_ask: Callable[[Question], AskResponse] | None,
        **options: Unpack[SandboxOptions],
    ) -> None:
        _refuse_unknown(options, SandboxOptions.__annotations__)
        if config is not None and "settings" in options:
            raise ValueError("`config` and `settings` each stand in for the repository's policy. Give one.")
        self._cwd = os.path.abspath(options.get("cwd", "."))
        self._environ, self._on_ask = dict(options.get("environ", os.environ)), on_ask
        if not os.path.isdir(self._cwd):
            raise PinfoldError(f"{self._cwd} is not a folder. Check `cwd`.")
        chosen = Options(
            config=None if config is None else os.fsdecode(config),
            srt=read_srt_file(os.path.join(self._cwd, options["settings"]))
            if "settings" in options
            else None,
            mode=options.get("mode"),
            presets=_texts("presets", options.get("presets", ())),
            allow_hosts=_texts("allow_hosts", options.get("allow_hosts", ())),
            allow_reads=_texts("allow_read", options.get("allow_read", ())),
            allow_writes=_texts("allow_write", options.get("allow_write", ())),
            accept_losses=_texts("accept_losses", options.get("accept_losses", ())),
        )
        self._request = Open(0, chosen, self._cwd, bool(options.get("snapshot")), None)
        self.main = SupervisorLink(self._request, self._environ, on_ask)
        self._others: list[SupervisorLink] = []
        self._is_closed = False
        self._lock = threading.Lock()

    def call(self, args: Arguments, options: CallOptions) -> ApiCall:
        _refuse_unknown(options, CallOptions.__annotations__)
        if not (arguments := _texts("a command", args)):
            raise ValueError("a command needs a program")
        if not isinstance(options.get("task") or "", str):
            raise TypeError("`task` must be a string")
        folder, grants = os.path.join(self._cwd, options.get("cwd") or ""), options.get("grants")
        link = self._link_with(grants) if grants and any(grants) else self.main
        try:
            return ApiCall(link, arguments, folder, options)
        except BaseException:
            if link is not self.main:
                link.close()
            raise

    def check(self, kind: CheckKind, target: Path | Arguments) -> Future[Checked]:
        words = _texts("target", [target] if isinstance(target, str | os.PathLike) else target)
        if kind not in TARGET_KINDS or not (words and words[0]):
            raise ValueError(f"name one of {', '.join(TARGET_KINDS)}, and then what to check")
        if len(words) > 1 and kind not in ("exec", "http"):
            raise ValueError("check one host or path at a time")
        number, future = self.main.expect()
        self.main.send(Check(number, kind, words))
        return future

    def close(self) -> list[Future[None]]:
        with self._lock:
            self._is_closed = True
        return [link.close() for link in (self.main, *self._others)]

    def _link_with(self, grants: Grants) -> SupervisorLink:
        """Processes in one sandbox can act through each other, so a grant needs a sandbox to itself."""

        def absolute(name: str, paths: Sequence[Path]) -> tuple[str, ...]:
            home = self._environ.get("HOME", "")
            spelt = (home + it[1:] if it.partition("/")[0] == "~" else it for it in _texts(name, paths))
            return tuple(os.path.normpath(os.path.join(self._cwd, path)) for path in spelt)

        hosts = _texts("hosts", grants.hosts)
        exact = ExactGrants(hosts, absolute("read", grants.read), absolute("write", grants.write))
        with self._lock:
            if self._is_closed or self.main.closed.done():
                raise PinfoldError("the sandbox is closed.")
            link = SupervisorLink(self._request._replace(grants=exact), self._environ, self._on_ask)
            self._others = [*(other for other in self._others if not other.closed.done()), link]
        return link
