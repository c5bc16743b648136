"""`Sandbox` and `Process`, modelled on `subprocess`."""

import contextlib
import os
import selectors
import subprocess
import time
from collections.abc import Callable
from typing import Any, Literal, Self, Unpack, overload

from fsguard.rules.verdict import Verdict
from pinfold.api import calls
from pinfold.api.calls import Arguments, CallOptions, CheckKind, Result, RunOptions, SandboxOptions
from pinfold.api.link import AskResponse
from pinfold.api.messages import Path
from pinfold.run.approval.broker import Question


class Process(calls.Handle):
    """A command under way. Leaving its `with` block kills it, if it still runs."""

    def __init__(self, call: calls.ApiCall) -> None:
        super().__init__(call)
        self.stdin, self.stdout, self.stderr = call.pipes

    def wait(self, timeout: float | None = None) -> int:
        try:
            return self._call.ended.result(timeout).status
        except TimeoutError:
            raise subprocess.TimeoutExpired(self.args, timeout or 0) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._call.ended.done():
            self.kill()
            self._call.ended.exception()
        self._call.close_pipes()


def _communicate(process: Process, run: calls.RunCall) -> int:
    """Feeds a process its input, collects its output, and gives its status. Raises TimeoutExpired."""
    deadline = None if run.timeout is None else time.monotonic() + run.timeout
    unsent = memoryview(run.input)

    def time_left() -> float | None:
        if deadline is not None and time.monotonic() >= deadline:
            raise run.expired(process)
        return deadline and deadline - time.monotonic()

    with selectors.DefaultSelector() as selector:
        if process.stdin:
            os.set_blocking(process.stdin.fileno(), False)
            selector.register(process.stdin, selectors.EVENT_WRITE)
        for pipe, output in zip((process.stdout, process.stderr), run.outputs, strict=True):
            if pipe:
                selector.register(pipe, selectors.EVENT_READ, output)
        while selector.get_map():
            for key, _ in selector.select(time_left()):
                if key.data is None:
                    unsent = unsent[_write_some(key.fd, unsent) :]
                    if process.stdin and not unsent:
                        selector.unregister(key.fd)
                        process.stdin.close()
                elif piece := os.read(key.fd, calls.PIECE):
                    key.data.add(piece)
                else:
                    selector.unregister(key.fd)
    return process.wait(time_left())


def _write_some(descriptor: int, data: memoryview) -> int:
    """What nobody will read counts as written."""
    with contextlib.suppress(BrokenPipeError):
        return os.write(descriptor, data[: calls.PIECE])
    return len(data)


class Sandbox:
    """One sandbox for many commands. Its methods may be called from several threads at once."""

    def __init__(
        self,
        config: Path | None = None,
        *,
        on_ask: Callable[[Question], AskResponse] | None = None,
        **options: Unpack[SandboxOptions],
    ) -> None:
        self._client = calls.SandboxBase(config, on_ask, **options)
        try:
            _, self.wall, self.workspace, self.run_id, _ = self._client.main.opened.result()
        except BaseException:
            self._client.close()
            raise

    @overload
    def run(self, args: Arguments, *, text: Literal[True], **options: Unpack[RunOptions]) -> Result[str]: ...

    @overload
    def run(
        self, args: Arguments, *, text: Literal[False] = False, **options: Unpack[RunOptions]
    ) -> Result[bytes]: ...

    def run(self, args: Arguments, *, text: bool = False, **options: Unpack[RunOptions]) -> Result[Any]:
        """Run a command to its end, as `subprocess.run` does."""
        run = calls.RunCall(options, text)
        with self.spawn(args, **run.spawning) as process:
            try:
                status = _communicate(process, run)
            except BaseException as error:
                process.kill()  # What holds the pipes may have outlived the command.
                if isinstance(error, subprocess.TimeoutExpired):
                    raise run.expired(process) from None
                raise
        return run.result(process, status)

    def spawn(self, args: Arguments, **options: Unpack[CallOptions]) -> Process:
        """Start a command, as `subprocess.Popen` does."""
        call = self._client.call(args, options)
        try:
            call.started.result()
        except BaseException:
            call.kill()
            call.close_pipes()
            raise
        return Process(call)

    def check(self, kind: CheckKind, target: Path | Arguments) -> Verdict:
        """The policy's verdict, without running or asking anything."""
        return self._client.check(kind, target).result().verdict

    def close(self) -> None:
        """End every process in the sandbox, and wait for that."""
        for closed in self._client.close():
            closed.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
