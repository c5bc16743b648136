"""Confines one of pinfold's own processes, or a program that parses for it, with Seatbelt."""

import ctypes
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from fsguard.macos.seatbelt import services
from fsguard.macos.seatbelt.sbpl import Rule, Section, allow, call, deny, each, render
from fsguard.macos.seatbelt.spelling import respell
from fsguard.macos.system import System
from fsguard.wall import WallError

if TYPE_CHECKING:
    import subprocess

SYSTEM = System()
# Where the loader finds the system's libraries, from one release to another.
_SHARED_CACHES = (b"/private/var/db/dyld", b"/System/Cryptexes", b"/System/Volumes/Preboot/Cryptexes")


def _reading(paths: Iterable[bytes]) -> list[Rule]:
    """With a run's own refusals, and its facts of the kernel, which leave out other processes' variables."""
    of_runs = services.process_rules()
    return [
        deny("default"),
        *(it for it in of_runs if it.action == "deny" or it.operations == ("sysctl-read",)),
        allow("process-info*", [call("target", "self")]),
        allow("file-read-metadata"),
        allow("file-read* file-map-executable", each("subpath", [*paths, b"/usr/lib", b"/System/Library"])),
    ]


def profile(readable: Iterable[str], dials: bool) -> str:
    # A descriptor's file is opened by its name under /dev/fd, and all else by its real path.
    paths = [os.fsencode(it if it.startswith("/dev/fd/") else os.path.realpath(it)) for it in readable]
    rules = _reading(paths)
    if dials:
        rules += [
            allow("network-outbound", [call("remote", "ip", b"*:*")]),
            allow("network-bind network-inbound", [call("local", "ip", b"*:*")]),
        ]
    return render([Section("A process of pinfold's own", rules)], b"pinfold proxy")


def confine(readable: Iterable[str], dials: bool) -> None:
    complaint = ctypes.c_char_p()
    start = ctypes.CDLL(SYSTEM.library).sandbox_init
    if start(profile(readable, dials).encode(), ctypes.c_uint64(0), ctypes.byref(complaint)):
        raise WallError(f"Seatbelt refused its profile: {os.fsdecode(complaint.value or b'')}")


def program_profile(program: str, readable: Iterable[str]) -> str:
    rules = [
        *_reading([*(respell(os.fsencode(it)) for it in readable), *_SHARED_CACHES]),
        allow("process-exec*", [call("literal", respell(os.fsencode(program)))]),
        allow("file-read*", each("literal", [b"/", b"/dev/null", b"/dev/urandom"])),
        allow("file-write*", [call("literal", b"/dev/null")]),
    ]
    return render([Section("A program that parses for pinfold", rules)], b"pinfold parser")


def start_confined(
    program: str, arguments: Sequence[str], code: Sequence[str], readable: Sequence[str], **options: Any
) -> "subprocess.Popen[bytes]":
    """Starts a program that can start no other, and read only `code` and `readable`. All are real paths.

    The options are those of `Popen`. If Seatbelt refuses the profile, the process fails and starts nothing.
    """
    import subprocess

    try:
        launcher = [SYSTEM.sandbox_exec, "-p", program_profile(program, [*code, *readable])]
    except WallError as error:  # No profile can name one of the paths.
        raise ValueError(error) from error
    return subprocess.Popen([*launcher, "--", program, *arguments[1:]], **options)
