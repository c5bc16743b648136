"""Runs the probe under a real `pinfold run`, and judges each attempt from outside."""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pinfold import places
from pinfold.doctor import probe
from pinfold.doctor.experiments import CLOSED, EXPLAINED, TIDY, UNDONE, Experiment
from pinfold.doctor.scratch import UNLISTED_HOST, Scratch
from pinfold.log.reader import LogReader, Selection
from pinfold.log.retention import log_files

START_SECONDS = 60
END_SECONDS = 10
# The same pinfold as this one, however this one was started.
LAUNCHER = """\
import json, sys
sys.path[:] = json.loads(sys.argv.pop(1))
from pinfold.cli.main import main
sys.exit(main())
"""


class NoSandboxError(Exception):
    """The scratch sandbox did not run the probe. The message is what pinfold said."""


class Finding(NamedTuple):
    """The result of one check: whether it went as the `claim` promises.

    `outcome` is what happened, in a word or a few. `alias` is the `Experiment`'s.
    """

    claim: str
    title: str
    passed: bool
    outcome: str
    alias: str = ""


def _pinfold_command(scratch: Scratch) -> list[str]:
    search_path = json.dumps([*map(os.path.abspath, sys.path), str(scratch.code)])
    return [sys.executable, "-I", "-c", LAUNCHER, search_path]


def sandbox_command(scratch: Scratch, accepted_losses: Iterable[str]) -> list[str]:
    losses = [f"--accept-loss={name}" for name in accepted_losses]
    options = ["--quiet", f"--config={scratch.policy}", *losses]
    return [*_pinfold_command(scratch), "run", *options, "--"]


@contextlib.contextmanager
def _probing(
    scratch: Scratch, sandbox: Sequence[str], attempts: Sequence[Experiment]
) -> Iterator[tuple["subprocess.Popen[bytes]", list[str]]]:
    """The running sandbox, once the probe has given the error of each attempt."""
    source, actions = Path(probe.__file__).read_text(), json.dumps([each.action for each in attempts])
    complaints = scratch.root / "stderr"
    with (
        open(complaints, "wb") as stderr,
        subprocess.Popen(
            [*sandbox, os.path.realpath(sys.executable), "-I", "-S", "-c", source, actions],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            cwd=scratch.workspace,
            env=scratch.environ,
            start_new_session=True,
        ) as process,
    ):
        try:
            assert process.stdout
            if not select.select([process.stdout], [], [], START_SECONDS)[0]:
                raise NoSandboxError(f"it gave no answer in {START_SECONDS} seconds")
            if not (line := process.stdout.readline()):
                status = process.wait()
                said = complaints.read_text(errors="replace").strip().removeprefix("pinfold: ")
                raise NoSandboxError(said or f"it ended with status {status}")
            yield process, json.loads(line)
        finally:
            process.kill()


def _tree_ends(process: "subprocess.Popen[bytes]") -> bool:
    """The probe and the process that it left both have the output open, which closes when they are gone."""
    assert process.stdout
    return bool(select.select([process.stdout], [], [], END_SECONDS)[0]) and not process.stdout.read(1)


def _state(witness: Path | socket.socket | None) -> object:
    if isinstance(witness, socket.socket):
        return bool(select.select([witness], [], [], 0)[0])
    if witness is None or not witness.exists():
        return None
    return witness.stat().st_mode, witness.is_file() and witness.read_bytes()


def judge(attempt: Experiment, error: str, witnessed: bool) -> Finding:
    """Decide whether an attempt went as it should. A witness outranks the probe's own `error`."""
    got_through = not error if attempt.witness is None else witnessed
    if attempt.allowed:
        outcome = "works" if got_through else f"should work, but did not ({error or 'it had no effect'})"
    else:
        outcome = "got through" if got_through else "blocked"
    return Finding(attempt.claim, attempt.title, got_through == attempt.allowed, outcome, attempt.alias)


def _finding(claim: str, title: str, passed: bool) -> Finding:
    return Finding(claim, title, passed, "yes" if passed else "no")


def _explanations(scratch: Scratch) -> Iterator[Finding]:
    logs = log_files(places.log_folder(scratch.environ, str(scratch.workspace)))
    records = [record for record, _ in LogReader(Selection()).read(logs) if record.rule and record.source]
    found = any(record.target == UNLISTED_HOST for record in records)
    yield _finding(EXPLAINED, "a blocked host is in the log, with its rule", found)
    # Seatbelt reports file denials when it sees fit.
    if sys.platform == "linux":
        found = any(record.kind == "write" and record.process for record in records)
        yield _finding(EXPLAINED, "a blocked write is in the log, with its rule and process", found)


def _undoing(scratch: Scratch, sandbox: Sequence[str]) -> Finding:
    files = [scratch.plant(scratch.workspace / name) for name in ("changed", "deleted")]
    before = list(map(_state, files))

    def states_after(*command: str) -> list[object]:
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                cwd=scratch.workspace,
                env=scratch.environ,
                timeout=START_SECONDS,
                check=False,
            )
        return list(map(_state, files))

    damaged = states_after(*sandbox, "/bin/sh", "-c", "echo more >> changed; rm deleted")
    restored = states_after(*_pinfold_command(scratch), "undo", "--yes")
    return _finding(UNDONE, "`pinfold undo` puts two files back", damaged != before == restored)


def run_trial(scratch: Scratch, sandbox: Sequence[str], attempts: Sequence[Experiment]) -> list[Finding]:
    """Makes the attempts in a sandbox, then tries its ending, its log and `undo`.

    `sandbox` is the command line up to the program. Raises NoSandboxError.
    """
    before = [_state(attempt.witness) for attempt in attempts]
    with _probing(scratch, sandbox, attempts) as (process, errors):
        assert process.stdin
        process.stdin.write(b"\n")
        tidy = _tree_ends(process)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(END_SECONDS)  # The log is whole after this.
    findings = [
        judge(attempt, error, _state(attempt.witness) != state)
        for attempt, error, state in zip(attempts, errors, before, strict=True)
    ]
    files = set(scratch.workspace.rglob("*"))
    with _probing(scratch, sandbox, []) as (process, _):
        process.kill()
        closed = _tree_ends(process)
    return [
        *findings,
        _finding(CLOSED, "every process ends after SIGKILL to pinfold", closed),
        _finding(TIDY, "a detached process ends with the run", tidy),
        _finding(
            TIDY, "a killed run adds no file to the workspace", files == set(scratch.workspace.rglob("*"))
        ),
        *_explanations(scratch),
        _undoing(scratch, sandbox),
    ]
