"""Every test process lives in a network namespace with no route out, a scratch HOME and no secrets."""

import ctypes
import fcntl
import os
import shutil
import socket
import struct
import tempfile

import pytest

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
KEPT_VARIABLES = ("PATH", "CI", "TERM", "PYTHONDONTWRITEBYTECODE")


def write_text(path, text):
    with open(path, "w") as file:
        file.write(text)


def leave_the_network():
    libc = ctypes.CDLL(None, use_errno=True)
    uid, gid = os.geteuid(), os.getegid()
    if libc.unshare(CLONE_NEWNET | (CLONE_NEWUSER if uid else 0)):
        pytest.exit(f"the tests need a network namespace of their own: {os.strerror(ctypes.get_errno())}")
    if uid:
        write_text("/proc/self/setgroups", "deny")
        write_text("/proc/self/uid_map", f"{uid} {uid} 1")
        write_text("/proc/self/gid_map", f"{gid} {gid} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    write_text("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
    if uid:
        # A new user namespace grants every capability, which would make permission tests meaningless.
        assert libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)) == 0


def pytest_configure(config):
    if config.getoption("numprocesses", None) and not hasattr(config, "workerinput"):
        return  # This process only hands tests to workers, and each of them isolates itself.
    leave_the_network()
    home = tempfile.mkdtemp(prefix="pinfold-home-")
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    for name in list(os.environ):
        if name not in KEPT_VARIABLES and not name.startswith(("PYTEST_", "PINFOLD_TEST_")):
            del os.environ[name]
    os.environ.update(HOME=home, LANG="C.UTF-8")


@pytest.fixture(scope="session")
def need():
    """`need("curl")` is the program's path. Without it the test skips, or in CI fails."""

    def find(program):
        path = shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")
        if path is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
        return path

    return find
