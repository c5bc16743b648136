"""Runs inside the sandbox: tries each named line of Python, and reports "ok" or the name of its errno."""

import ctypes
import errno
import json
import sys

PRELUDE = "import ctypes, fcntl, os, signal, socket, subprocess, termios"


def libc(name, *arguments):
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    result = function(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), name)
    return result


def outcome(code):
    try:
        exec(f"{PRELUDE}\n{code}", {"libc": libc})
    except OSError as error:
        name = errno.errorcode[error.errno]
        return "EACCES" if (sys.platform, name) == ("darwin", "EPERM") else name  # Seatbelt's refusal.
    return "ok"


if __name__ == "__main__":
    print(json.dumps({name: outcome(code) for name, code in json.loads(sys.argv[1]).items()}))
