import hashlib
import os
import subprocess

import pytest

from fsguard.programs import HostProgramReader
from fsguard.rules.commands import CommandPolicy, parse_command_rule
from fsguard.rules.launches import describe, judge

DENIED = ("sudo", "shutdown", "nc -l", "yum install", "perl -w")
POLICY = CommandPolicy([parse_command_rule("deny", match, "test") for match in DENIED])
BINARY = b"\x7fELF fake"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def program(name, content=BINARY):
    with open(name, "wb") as file:
        file.write(content)
    os.chmod(name, 0o755)


def invocations(line, argv0=None, **options):
    called, *arguments = os.fsencode(line).split()
    argv = [argv0 or called, *arguments]
    return describe(called, os.path.realpath(called), argv, HostProgramReader(), **options)


def refused(line, argv0=None):
    return judge(POLICY, invocations(line, argv0)).action == "deny"


def test_a_program_is_refused_under_any_name():
    program("sudo")
    program("cat")
    os.symlink("sudo", "innocent")
    assert refused("./sudo") and refused("./innocent") and refused("./innocent", argv0=b"ls")
    assert not refused("./cat sudo.txt") and not refused("./cat sudo")


def test_every_link_on_the_way_gives_a_name():
    program("systemctl")
    os.mkdir("sbin")
    os.symlink("../systemctl", "sbin/shutdown")
    os.symlink("sbin/shutdown", "innocent")
    assert invocations("./innocent")[0].names == ("innocent", "shutdown", "systemctl")
    assert refused("./innocent") and not refused("./systemctl status")


def test_one_name_of_a_multi_call_binary(need):
    busybox = need("busybox")
    for name in ("nc", "ls"):
        os.symlink(busybox, name)
    assert refused("./nc -l") and refused(f"{busybox} nc -l") and refused(f"{busybox} /any/nc -l")
    assert refused("./ls -l", argv0=b"nc") and refused("./ls -l", argv0=b"-nc")
    assert refused("./ls nc -l", argv0=b"busybox") and refused(f"{busybox} {'busybox ' * 20} nc -l")
    for line in ("./ls -l", "./ls nc -l", "./nc host 1", f"{busybox} ls -l nc", busybox):
        assert not refused(line)


@pytest.mark.parametrize("argv", [["-echo"], ["busybox", "/any/echo"], ["busybox2", "busybox", "echo"]])
def test_busybox_picks_the_applet_that_we_expect(need, argv):
    busybox = os.fsencode(need("busybox"))
    assert subprocess.check_output([*argv, "ran"], executable=busybox) == b"ran\n"
    last = describe(busybox, busybox, [*map(os.fsencode, argv), b"ran"], HostProgramReader())[-1]
    assert (last.claimed_name, last.arguments) == ("echo", ("ran",))


def test_debian_alternatives():
    for name in ("nc.openbsd", "nc.traditional", "shutdown.sh"):
        program(name)
    os.mkdir("alternatives")
    os.symlink("../nc.openbsd", "alternatives/nc")
    os.symlink("alternatives/nc", "nc")
    assert refused("./nc -l") and refused("./nc.openbsd -l") and refused("./nc.traditional -l")
    assert not refused("./nc.openbsd host 1") and not refused("./shutdown.sh")


@pytest.mark.parametrize("loader", ["ld.so", "ld-linux-x86-64.so.2", "ld-musl-aarch64.so.1", "ld-2.31.so"])
def test_a_loader_stands_for_its_program(loader):
    for name in (loader, "sudo", "cat"):
        program(name)
    os.symlink("sudo", "innocent")
    assert refused(f"./{loader} ./sudo")
    assert refused(f"./{loader} --library-path . --inhibit-cache ./innocent")
    assert refused(f"./{loader} --argv0 nc ./cat -l")
    assert not refused(f"./{loader} ./cat sudo") and not refused(f"./{loader} --list ./sudo")


def test_scripts_and_their_interpreters():
    program("perl")
    program("yum", b"#!./perl\n")
    program("inner", b"#! ./perl  -w \n")
    program("outer", b"#!./inner\n")
    assert refused("./yum install x") and refused("./inner") and refused("./outer")
    assert not refused("./yum list")


@pytest.mark.parametrize("rest", [b"", b"\n", b" one two \t\nnext", b"\tone\0two\n", b" one\r\n"])
def test_interpreter_lines_are_read_as_the_kernel_reads_them(need, rest):
    program("inner", b"#! " + os.fsencode(need("echo")) + rest)
    program("outer", b"#!./inner x\n")
    printed = subprocess.check_output(["./outer", "last"])
    assert " ".join(invocations("./outer last")[-1].arguments) + "\n" == printed.decode()


def test_odd_execs_are_described():
    program("loop", b"#!./loop\n")
    program("orphan", b"#!/missing/sudo\n")
    os.mkfifo("pipe")
    assert not refused("./loop") and not refused("./pipe") and refused("./orphan")
    assert describe(b"\xff", b"/\xff", [], HostProgramReader())[0].names == (os.fsdecode(b"\xff"),)


def test_digests_are_computed_on_request_only():
    program("tool")
    assert invocations("./tool")[0].sha256 is None
    assert invocations("./tool", with_digest=True)[0].sha256 == hashlib.sha256(BINARY).hexdigest()


def test_a_fresh_script_is_asked_about_though_its_interpreter_is_old(folder):
    class Watching(HostProgramReader):
        def written(self, real_path):
            return real_path.endswith(b"/fresh")

    policy = CommandPolicy([parse_command_rule("ask", "*", "test", path=str(folder), written=True)])
    for name, expected in ((b"fresh", "ask"), (b"old", "allow")):
        program(name, b"#!/bin/sh\n")
        assert judge(policy, describe(name, os.path.realpath(name), [name], Watching())).action == expected
