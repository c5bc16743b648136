"""The policy's verdicts on one event."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from fsguard.events import EventKind
from fsguard.macos.endpoint_security.decoding import Connection, Execution, FileAccess, MachLookUp
from fsguard.macos.messages import Watch
from fsguard.macos.seatbelt import services
from fsguard.macos.seatbelt.spelling import respell
from fsguard.programs import HostProgramReader
from fsguard.rules import changes, globs, launches
from fsguard.rules.paths import FilePolicy
from fsguard.rules.policy import Policy
from fsguard.rules.verdict import Verdict, strictest


class Judgement(NamedTuple):
    """The verdict on one thing that an event does. A rename, for example, has several."""

    kind: EventKind
    target: bytes
    operation: str
    verdict: Verdict


class MacProgramReader(HostProgramReader):
    """The files as a process in `folder` sees them, in a run that began at `started`, in nanoseconds."""

    def __init__(self, folder: bytes, started: int) -> None:
        self._folder, self._started = folder, started

    def resolve(self, path: bytes) -> bytes | None:
        return super().resolve(os.path.join(self._folder, path))

    def read_link(self, path: bytes) -> bytes | None:
        return super().read_link(os.path.join(self._folder, path))

    def written(self, real_path: bytes) -> bool:
        return os.path.exists(real_path) and os.stat(real_path).st_ctime_ns >= self._started


def _listing(folder: bytes) -> list[tuple[bytes, bool, bool]]:
    with os.scandir(folder) as entries:
        return [(it.name, it.is_dir(follow_symlinks=False), it.is_symlink()) for it in entries]


def _is_the_profiles(path: bytes) -> bool:
    """Whether the profile has rules of its own for this path, whatever the policy says."""
    return path == b"/" or globs.within(path, b"/dev")


def on_access(files: FilePolicy, access: FileAccess) -> Iterator[Judgement]:
    reads, writes = ([respell(path) for path in paths] for paths in (access.reads, access.writes))
    for path in (it for it in reads if not _is_the_profiles(it)):
        yield Judgement("read", path, access.operation, files.decide("read", path))
    for path in (it for it in writes if not globs.within(it, b"/dev")):
        yield Judgement("write", path, access.operation, changes.write_verdict(files, path, access.is_folder))
    carries = access.moves and access.is_folder
    if carries and (carried := changes.moved_contents(files, reads[0], writes[-1], _listing)):
        side, path, verdict = carried
        yield Judgement("write" if side == "write" else "read", path, access.operation, verdict)


def on_execution(policy: Policy, execution: Execution, started: int) -> Iterator[Judgement]:
    image, inspect = execution.image, MacProgramReader(execution.folder, started)
    called = execution.called if inspect.resolve(execution.called) == image.path else image.path
    with_digest = policy.commands.needs_digest
    first, *rest = launches.describe(called, image.path, execution.arguments, inspect, with_digest)
    signed = first._replace(team_id=image.team_id, signing_id=image.signing_id, platform=image.platform)
    invocations = [signed, *rest]
    if script := execution.script:
        # The kernel has put the interpreter and its options before the script's name.
        words = execution.arguments
        start = next((at for at in range(1, len(words)) if inspect.resolve(words[at]) == script), None)
        own = words[start:] if start else (script, *words[2:])
        invocations.append(launches.describe(own[0], script, own, inspect, with_digest)[0])
    path = respell(execution.script or image.path)
    places = (policy.files.decide("run", respell(it.path)) for it in invocations if it.path[:1] == b"/")
    yield Judgement("read", path, "exec", policy.files.decide("read", path))
    yield Judgement("exec", path, "exec", strictest(launches.judge(policy.commands, invocations), *places))


def judge(
    watch: Watch, subject: FileAccess | Execution | Connection | MachLookUp, started: int
) -> list[Judgement]:
    if isinstance(subject, FileAccess):
        return list(on_access(watch.policy.files, subject))
    if isinstance(subject, Execution):
        return list(on_execution(watch.policy, subject, started))
    if isinstance(subject, Connection):
        path = respell(subject.path)
        is_own = watch.own_sockets and globs.within(path, watch.own_sockets)
        return [] if is_own else [Judgement("socket", path, "connect", watch.policy.decide_socket(path))]
    if services.is_among(subject.service, watch.services):
        return []
    return [Judgement("socket", subject.service, "mach-lookup", services.refusal(subject.service))]
