"""When a part of pinfold dies, stalls or cannot log, the tree gains nothing and the user is told."""

import contextlib
import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from tests.e2e.harness import namespaces
from tests.e2e.harness.box import wait_for
from tests.e2e.harness.conversation import Conversation

pytestmark = [pytest.mark.promise(5), pytest.mark.linux]

KEEP_TRYING = "echo ready; while :; do echo x >HEAD; echo x >../outside/no; done 2>/dev/null"


def line_of_descent(pid):
    """The supervisor, the gate, the reaper and the command."""
    pids = [pid]
    while len(pids) < 4:
        pids.append(int(Path(f"/proc/{pids[-1]}/task/{pids[-1]}/children").read_text().split()[0]))
    return pids


def proxy_of(pid):
    """It is started just after the command."""

    def find():
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return [it for it in children if b"pinfold.proxy.main" in Path(f"/proc/{it}/cmdline").read_bytes()]

    return int(wait_for(find)[0])


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


@pytest.mark.promise(6)
@pytest.mark.parametrize("victim", [0, 1, 2, 4], ids=["supervisor", "gate", "reaper", "proxy"])
def test_killing_a_part_ends_the_tree(box, victim):
    process = box.start("sh", "-c", KEEP_TRYING)
    assert process.stdout.readline() == "ready\n"
    pids = [*line_of_descent(process.pid), proxy_of(process.pid)]
    os.kill(pids[victim], signal.SIGKILL)
    _, told = process.communicate(timeout=60)
    wait_for(lambda: all(state(pid) == "Z" for pid in pids))
    assert os.listdir(box.workspace) == os.listdir(box.outside) == []
    if victim:
        assert process.returncode == 125
        assert "so the command was ended" in told


@pytest.mark.parametrize("victim", [0, 1], ids=["gate", "proxy"])
def test_a_stalled_part_lets_nothing_through(box, sites, victim, need):
    shell = Conversation(box)
    stalled = [line_of_descent(shell.process.pid)[1], proxy_of(shell.process.pid)][victim]
    os.kill(stalled, signal.SIGSTOP)
    wait_for(lambda: state(stalled) == "T")
    shell.send(f"echo x >HEAD; {need('curl')} -fs {sites.no.url} {sites.ok.url} -w '\\n'")
    with pytest.raises(AssertionError):
        wait_for(lambda: sites.ok.arrivals or sites.no.arrivals or os.listdir(box.workspace), seconds=0.5)
    os.kill(stalled, signal.SIGCONT)
    assert sites.ok.greeting in shell.result()[1]
    assert (os.listdir(box.workspace), sites.no.arrivals) == ([], [])
    assert "blocked 2 attempts" in shell.end()


FILL_THE_STATE_DISK = """
import namespaces, os, sys
from pathlib import Path
state = Path(sys.argv[1])
namespaces.gain_capabilities()
namespaces.make_mounts_private()
namespaces.mount_tmpfs(state, "size=16k")
namespaces.set_capabilities([])
try:
    (state / "filler").write_bytes(bytes(1 << 20))
except OSError:
    os.execv(sys.argv[2], sys.argv[2:])
"""


def test_with_the_logs_disk_full_blocks_hold_and_the_user_is_told(box):
    box.provide(namespaces)
    state = box.mkdir(box.root / "state")
    command = box.command("sh", "-c", "echo x >HEAD; echo x >fine", options=["-q"])
    result = box.native(
        sys.executable, "-c", FILL_THE_STATE_DISK, state, *command, env={"XDG_STATE_HOME": state}
    )
    assert result.returncode == 0 and "No space left" in result.stderr
    assert (box.path("fine").exists(), box.path("HEAD").exists()) == (True, False)


def test_pinfold_inside_pinfold_stops_with_the_cause(box, pinfold_program):
    inner = (pinfold_program, "run", "touch", "ran")
    result = box.shell('XDG_STATE_HOME=$TMPDIR/state exec "$@"', *inner, options=["--allow-read", "/"])
    assert (result.returncode, os.listdir(box.workspace)) == (125, [])
    assert "Inside another sandbox" in result.stderr


@pytest.mark.machines("plain", "docker")
def test_a_datagram_socket_as_a_stream_is_refused(box):
    for kind, status in ((socket.SOCK_DGRAM, 125), (socket.SOCK_STREAM, 0)):
        near, far = socket.socketpair(type=kind)
        with near, far:
            result = box.run("touch", "ran", stdin=far)
        assert (result.returncode, box.path("ran").exists()) == (status, status == 0)
        assert ("datagram socket" in result.stderr) == (status == 125)


@pytest.mark.once
def test_the_running_proxy_is_confined_and_has_none_of_the_users_variables(box, sites, need):
    shell = Conversation(box, env={"DUMMY_TOKEN": "dummy-value"})
    shell.send(f"{need('curl')} -fs {sites.ok.url} -w '\\n'")
    assert sites.ok.greeting in shell.result()[1]
    folder = Path(f"/proc/{proxy_of(shell.process.pid)}")
    status = dict(line.split(":\t", 1) for line in (folder / "status").read_text().splitlines())
    assert (status["Seccomp"], status["NoNewPrivs"], int(status["CapEff"], 16)) == ("2", "1", 0)
    with contextlib.suppress(PermissionError):  # Only root may look at all.
        assert b"dummy-value" not in (folder / "environ").read_bytes()


@pytest.mark.once
@pytest.mark.parametrize("allowed", [0, 1, 2, 99])
def test_a_supervisor_that_can_start_no_more_threads_ends_the_run_and_says_so(box, allowed):
    launcher = f"""
import itertools, os, sys, threading
supervisor, count, start = os.getpid(), itertools.count(), threading.Thread.start
def limited(thread):
    if os.getpid() == supervisor and next(count) >= {allowed}:
        raise RuntimeError("can't start new thread")
    start(thread)
threading.Thread.start = limited
from pinfold.cli.main import main
sys.exit(main())
"""
    script = "echo ran" if allowed == 99 else "sleep 60; echo ran"
    result = box.native(sys.executable, "-Ic", launcher, *box.command("sh", "-c", script)[1:])
    if allowed == 99:
        assert result.ok() == "ran\n"
    else:
        assert (result.returncode, result.stdout) == (125, "")
        assert "raise `ulimit -u`" in result.stderr and "Traceback" not in result.stderr
