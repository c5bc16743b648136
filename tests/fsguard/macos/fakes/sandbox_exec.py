"""A fake of sandbox-exec. It judges the first exec, and on an enforcing Mac all that follows."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

from tests.fsguard.macos.fakes import events, kernel
from tests.fsguard.macos.fakes.seatbelt import Profile


def leave(status, complaint):
    print(f"sandbox-exec: {complaint}", file=sys.stderr)
    sys.exit(status)


def start_parser(folder, profile, command):
    """A profile that is given as an argument is not a run's, and leaves no record."""
    if (folder / "enforcing").exists():
        kernel.confine(profile, folder / "system.log")
    os.execv(command[0], command)


def main(folder):
    folder = Path(folder)
    end = sys.argv.index("--")
    (flag, source, *parameters), command = sys.argv[1:end], sys.argv[end + 1 :]
    if flag == "-p":
        start_parser(folder, Profile(source), command)
    assert flag == "-f" and all(re.fullmatch(r"-D\w+=.*", it) for it in parameters)
    is_watched = parameters and (folder / "events").exists()
    if is_watched:
        events.send(folder, "fork", pid=os.getppid(), child=os.getpid())
        if events.send(folder, "exec", sys.argv, path=sys.argv[0]) == "deny":
            leave(71, "refused by the gate")
    # On a Mac, opening /dev/fd/N is a dup. Linux would check the pipe's owner.
    with open(int(source.removeprefix("/dev/fd/"))) as pipe:
        text = pipe.read()
    if (folder / "complaint").exists():
        leave(65, (folder / "complaint").read_text())
    if (folder / "too-large").exists() and "; Files" in text:
        leave(65, "data object length 70000 exceeds maximum")
    with open(folder / "compiled", "a") as compiled:
        compiled.write("files\n" * ("; Files" in text))
    try:
        profile = Profile(text)
    except Exception as error:
        leave(65, repr(error))
    (draft := folder / f"profile.{os.getpid()}").write_text(text)
    draft.replace(folder / "profile.sb")
    called = shutil.which(command[0])
    path = os.path.realpath(called)
    refused = is_watched and events.send(folder, "exec", command, path=path, called=called) != "allow"
    if refused or not profile.allows("process-exec", called if called == "/bin/cat" else path):
        leave(71, f"execvp() of '{command[0]}' failed: Operation not permitted")
    service = profile.messages[0] + ".open"
    mark = service if profile.allows("mach-lookup", global_name=service) else ""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    marks = {} if (folder / "unmarked").exists() else {"FAKE_OPEN_SERVICE": mark}
    if (folder / "enforcing").exists() and parameters:
        kernel.confine(profile, folder / "system.log")
    os.execve(called, command, {**os.environ, **marks})
