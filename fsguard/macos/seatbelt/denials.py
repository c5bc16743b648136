"""Seatbelt's denials, from the lines of `log stream`, each with the rule that explains it.

The system log merges and loses lines, and the tree chooses the names in them. They are no audit trail.
"""

import json
import os
import re

from fsguard.events import Event, EventKind, ProcessInfo
from fsguard.macos.seatbelt import services
from fsguard.rules import changes
from fsguard.rules.commands import Invocation
from fsguard.rules.policy import Policy
from fsguard.rules.verdict import Verdict, built_in, strictest

_DENIAL = re.compile(
    r"(?:(\d{1,9}) duplicate reports? for )?Sandbox: (.*?)\((\d{1,9})\) deny\(\d+\) ([\w*<>-]+) ?(.*)",
    re.DOTALL,
)
_LINKING = "forbidden-link-priv<"
# After it deletes a ref, git tries to remove each folder above, full or not.
_IN_GIT_FOLDER = re.compile(r"/\.git/(modules|worktrees)/")
_TIDIED = ("/.git", "/.git/worktrees")
_MOST_REPEATS = 1000
_RESOLVER = "/private/var/run/mDNSResponder"


def _of_profile(reason: str) -> Verdict:
    return built_in("Seatbelt profile", reason)


_WIDER = _of_profile("on macOS this is closed so that another rule can be enforced; see docs/macos.md")
_DIRECT = _of_profile("on macOS a program reaches hosts only by the proxy variables")
_LISTENING = _of_profile("on macOS a program listens only on the ports in `network.expose`")
_LEAVING = _of_profile("what macOS starts or scripts on request runs outside the sandbox")


def _explain(operation: str, target: str, policy: Policy) -> tuple[EventKind, Verdict] | None:
    path, files, is_path = os.fsencode(target), policy.files, target.startswith("/")
    if operation.startswith(("file-read", "file-clone")) and is_path:
        return "read", files.decide("read", path)
    if operation.startswith(("file-write", "file-link")) and is_path:
        return "write", changes.write_verdict(files, path)
    if operation.startswith("process-exec") and is_path:
        by_name = policy.commands.decide(Invocation((os.path.basename(target),), path, sha256=""))
        return "exec", strictest(by_name, files.decide("run", path), files.decide("read", path))
    if operation == "network-outbound":
        return "socket", policy.decide_socket(path) if is_path and target != _RESOLVER else _DIRECT
    if operation in ("network-bind", "network-inbound"):
        return "socket", _LISTENING
    if operation == "mach-lookup":
        return "socket", services.refusal(path)
    return ("exec", _LEAVING) if operation in ("lsopen", "appleevent-send", "job-creation") else None


def parse(line: bytes, tag: bytes, policy: Policy) -> list[Event]:
    """The events for one line of the system log: one for each time that its denial occurred.

    `policy` is in the Mac's spelling.
    """
    try:
        text, _, last = json.loads(line)["eventMessage"].rpartition("\n")
        os.fsencode(text)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return []
    if last != tag.decode() or not (found := _DENIAL.fullmatch(text)):
        return []
    repeats, program, pid, operation, target = found.groups()
    is_link = operation.startswith((_LINKING, "file-link"))
    if operation.startswith(_LINKING):  # The line names the file, and then its new name.
        operation, target = operation[len(_LINKING) : -1], target.partition(" /")[0]
    # Git tries to remove these folders in case they are empty, and to link objects before it copies them.
    is_tidying = operation == "file-write-unlink" and target.endswith(_TIDIED) and os.path.isdir(target)
    if program == "git" and (is_tidying or (is_link and "/objects/" in target)):
        return []
    if not (explained := _explain(operation, target, policy)):
        return []
    kind, verdict = explained
    if verdict.action == "allow" and operation == "file-write-unlink" and _IN_GIT_FOLDER.search(target):
        return []
    verdict = _WIDER if verdict.action == "allow" else verdict._replace(action="deny")
    known, verdict = policy.as_people_know(os.fsencode(target), verdict)
    event = Event(
        kind, os.fsdecode(known) or operation, operation, verdict, (ProcessInfo(int(pid), program, ()),)
    )
    return [] if services.is_routine(event) else [event] * min(int(repeats or 1), _MOST_REPEATS)


class LogStream:
    """The read end of the pipe from `log stream`."""

    def __init__(self, descriptor: int, tag: bytes) -> None:
        self._descriptor, self._tag = descriptor, tag
        self._partial = b""

    def fileno(self) -> int:
        return self._descriptor

    def read(self, policy: Policy) -> list[Event] | None:
        """None at the end, which comes at once for an account that may not read the log."""
        if not (data := os.read(self._descriptor, 1 << 16)):
            return None
        *lines, self._partial = (self._partial + data).split(b"\n")
        return [event for line in lines for event in parse(line, self._tag, policy)]

    def close(self) -> None:
        os.close(self._descriptor)
