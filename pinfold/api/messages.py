"""What a host and its supervisor tell each other. Each `number` gets one reply, which may be `Failed`."""

import errno
import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

from fsguard.rules.verdict import Verdict
from fsguard.wall import Started
from pinfold.errors import EXIT_FAILURE, PinfoldError
from pinfold.log.record import Record
from pinfold.policy.options import Options
from pinfold.run.approval.broker import Question

Path = str | os.PathLike[str]


class Grants(NamedTuple):
    """What one call may do beyond the policy. Hosts and paths are exact, with no wildcards."""

    hosts: Sequence[str] = ()
    read: Sequence[Path] = ()
    write: Sequence[Path] = ()


class ExactGrants(NamedTuple):
    """`Grants` with each path made absolute."""

    hosts: tuple[str, ...]
    read: tuple[str, ...]
    write: tuple[str, ...]


class Open(NamedTuple):
    """Starts the sandbox. One with `grants` serves one command."""

    number: int
    options: Options
    cwd: str
    snapshot: bool
    grants: ExactGrants | None
    has_on_ask: bool = False


class Opened(NamedTuple):
    """The reply to `Open`."""

    number: int
    wall: str
    workspace: str
    run: str
    notes: tuple[str, ...]


class Spawn(NamedTuple):
    """Starts a command, with three streams. `Started` answers `number`, and `Ended` answers `ending`."""

    number: int
    ending: int
    arguments: tuple[str, ...]
    folder: str
    variables: dict[str, str]
    task: str


class FileChange(NamedTuple):
    """A file or link that changed during a call. `runs_later` is why it will run outside, or empty."""

    path: str
    kind: Literal["added", "changed", "deleted", "held"]
    runs_later: str


class Ended(NamedTuple):
    """A command's status, what it was refused, and what it changed. `changes` is None if that is unknown."""

    number: int
    status: int
    denials: tuple[Record, ...]
    changes: tuple[FileChange, ...] | None


class SignalCall(NamedTuple):
    """A signal for one command."""

    command: int
    signal_number: int


class Kill(NamedTuple):
    """Kills a command, and all that it has started."""

    command: int


class Check(NamedTuple):
    """Asks for a verdict, as `pinfold check` does."""

    number: int
    kind: str
    words: tuple[str, ...]


class Choice(NamedTuple):
    """The host's answer to a question."""

    question: str
    choice: str


class Close(NamedTuple):
    """Ends the sandbox, and all of its commands."""


class Checked(NamedTuple):
    """The reply to `Check`."""

    number: int
    verdict: Verdict


class Failed(NamedTuple):
    """An exception for the caller to raise. `code` is an errno, or a PinfoldError's exit status."""

    number: int
    kind: Literal["pinfold", "os", "value"]
    message: str
    code: int

    def exception(self) -> Exception:
        if self.kind == "value":
            return ValueError(self.message)
        return (
            OSError(self.code, self.message) if self.kind == "os" else PinfoldError(self.message, self.code)
        )


def failed(number: int, error: Exception) -> Failed:
    if isinstance(error, OSError):
        return Failed(number, "os", error.strerror or str(error), error.errno or errno.EIO)
    kind: Literal["pinfold", "value"] = "value" if isinstance(error, ValueError) else "pinfold"
    return Failed(number, kind, str(error), getattr(error, "status", EXIT_FAILURE))


class Closed(NamedTuple):
    """The supervisor's last message. `cause` is what later calls raise."""

    cause: Failed
    problems: list[str]


CallReply = Opened | Started | Ended | Checked | Failed
TO_SUPERVISOR = (Open, Spawn, SignalCall, Kill, Check, Choice, Close)
TO_HOST = (Opened, Started, Ended, Checked, Failed, Question, Closed)
