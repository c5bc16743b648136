"""`[limits]`. Each command here ends by itself, and stays small, even if its limit is not enforced.

As root, set PINFOLD_TEST_CGROUP to an empty cgroup v2 folder that has the `memory` and `pids` controllers,
and every run here uses a real cgroup beneath it. Without that variable, no cgroup is touched.
"""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.e2e.harness.box import PYTHON, python_command, wait_for

BOTH_WALLS = pytest.mark.machines(*["plain", "no-userns"][: 1 + (sys.platform == "linux")])
SPIN = "import time\nwhile time.process_time() < {seconds}: pass"
CGROUP = os.environ.get("PINFOLD_TEST_CGROUP")
needs_cgroup = pytest.mark.skipif(not CGROUP, reason="PINFOLD_TEST_CGROUP names no cgroup")


def delegate(box, folder):
    for path in (folder, folder / "cgroup.procs", folder / "cgroup.subtree_control"):
        os.chown(path, box.user.uid or 0, -1)


@pytest.fixture
def make_box(make_box):
    def make(**options):
        box = make_box(**options)
        if CGROUP:
            # A user can move a process only within the delegated subtree, so the tests start there.
            Path(CGROUP, "tests").mkdir(exist_ok=True)
            Path(CGROUP, "tests/cgroup.procs").write_text(str(os.getpid()))
            delegate(box, Path(CGROUP))
            box.environment["PINFOLD_CGROUP"] = CGROUP
        return box

    return make


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def reached(box):
    return {record["target"] for record in box.denials(kind="limit")}


@pytest.mark.once
@pytest.mark.waits
def test_time_ends_the_run_with_124(box):
    box.configure(limits={"time": "5s"})
    result = box.shell("trap '' TERM; sleep 50 & echo ran; sleep 50; echo late")
    assert (result.returncode, result.stdout) == (124, "ran\n")
    assert result.stderr.startswith("pinfold: the time limit was reached") and "blocked" not in result.stderr
    assert reached(box) == {"time"}


@BOTH_WALLS
@pytest.mark.parametrize(("name", "amount", "status"), [("time", "8s", 124), ("cpu", "0.5s", 137)])
@pytest.mark.waits
@pytest.mark.heavy
def test_a_detached_process_is_limited_and_logged_while_the_job_is_stopped(box, name, amount, status):
    box.configure(limits={name: amount})
    source = """
        import contextlib, os, sys, time
        if os.fork():
            time.sleep(40)
            sys.exit()
        os.setsid()
        print(flush=True)
        sys.stdin.readline()
        with contextlib.suppress(PermissionError):
            os.mkdir("../outside/while-stopped")
        while sys.argv[1] == "cpu" and time.process_time() < 1: pass
        time.sleep(40)
    """
    run = box.start(*python_command(source, name))
    assert run.stdout.readline() == "\n"
    everyone = psutil.Process(run.pid).children(recursive=True)
    tree = [
        process
        for process in everyone
        if process.cmdline()[:2] == [PYTHON, "-c"] and name in process.cmdline()
    ]
    os.killpg(run.pid, signal.SIGSTOP)
    print(file=run.stdin, flush=True)
    wait_for(lambda: not any(map(is_alive, tree)))
    assert len(tree) == 2 and psutil.Process(run.pid).status() == psutil.STATUS_STOPPED
    if name == "time":  # Stay stopped until the reaper has been killed too.
        wait_for(lambda: sum(map(is_alive, everyone)) < len(everyone) - len(tree))
    os.killpg(run.pid, signal.SIGCONT)
    stderr = run.communicate(timeout=60)[1]
    assert run.returncode == status and f"the {name} limit was reached" in stderr
    assert {it["target"] for it in box.denials()} == {name, f"{box.outside}/while-stopped"}
    wait_for(lambda: not any(map(is_alive, everyone)))


@pytest.mark.once
@pytest.mark.promise(5)
def test_the_run_ends_if_its_watchdog_dies(box):
    box.configure(limits={"time": "1h"})
    run = box.start("sh", "-c", "echo ran; sleep 20")
    assert run.stdout.readline() == "ran\n"
    leaders = [child for child in psutil.Process(run.pid).children() if os.getsid(child.pid) == child.pid]
    min(leaders, key=lambda child: (child.create_time(), child.pid)).kill()
    assert "watchdog has died" in run.communicate(timeout=60)[1] and run.returncode == 125


@pytest.mark.linux
@BOTH_WALLS
def test_the_gates_work_counts_as_cpu(box):
    box.configure(limits={"cpu": "0.6s"})
    source = """
        import contextlib, os, time
        print("ran", flush=True)
        while time.process_time() < 0.4:
            with contextlib.suppress(PermissionError):
                os.mkdir("../workspace/" * 50 + "../outside/refused")
        print("unhindered")
    """
    result = box.python(source)
    assert (result.returncode, result.stdout) == (137, "ran\n") and reached(box) == {"cpu"}


@BOTH_WALLS
def test_cpu_is_summed_over_processes_that_each_stay_below_it(box):
    box.configure(limits={"cpu": "0.6s"})
    script = 'for i in 1 2 3 4 5 6 7 8; do python3 -c "$1"; echo $i; done'
    result = box.shell(script, SPIN.format(seconds=0.3))
    assert result.returncode == 137 and "1" in result.stdout and "8" not in result.stdout
    assert "the cpu limit was reached" in result.stderr and reached(box) == {"cpu"}


@pytest.mark.once
def test_memory_of_one_process(box):
    box.configure(limits={"memory": "100M"})
    take = "import sys, time; data = b'x' * (int(sys.argv[1]) << 20); time.sleep(float(sys.argv[2]))"
    assert box.python(take, "30", "0").returncode == 0
    result = box.python(take, "200", "40")
    assert result.returncode != 0 and "limits.memory = 100M" in result.stderr


@BOTH_WALLS
def test_memory_is_summed(box):
    box.configure(limits={"memory": "100M"})
    source = """
        import os, time
        for _ in range(3):
            if os.fork() == 0:
                data = b"x" * (50 << 20)
                time.sleep(40)
                os._exit(0)
        print(os.wait()[1])
    """
    result = box.python(source)
    assert result.ok() == "9\n" and "the memory limit was reached" in result.stderr


@BOTH_WALLS
def test_processes(any_box):
    any_box.configure(limits={"processes": 10})
    source = """
        import os, time
        try:
            for count in range(1, 30):
                if os.fork() == 0:
                    time.sleep(40)
                    os._exit(0)
                print(count, flush=True)
        except BlockingIOError:
            while '"limit"' not in open(os.environ["PINFOLD_DENIALS"]).read():
                time.sleep(0.05)
        else:
            time.sleep(40)
            print("unhindered")
    """
    result = any_box.python(source)
    assert "5" in result.stdout.split() and "unhindered" not in result.stdout
    is_exact = CGROUP or (any_box.has_namespaces and not any_box.user.is_root)
    assert result.stdout.split()[-1] == "9" if is_exact else result.returncode == 137
    assert "the processes limit was reached" in result.stderr


@BOTH_WALLS
def test_file_size(box):
    box.configure(limits={"file_size": "100K"})
    assert box.shell("head -c 50000 /dev/zero > small").returncode == 0
    assert box.python("import os; os.truncate('small', 500000)").returncode == 1
    result = box.shell("head -c 500000 /dev/zero > large")
    assert (box.path("small").stat().st_size, box.path("large").stat().st_size) == (50000, 102400)
    assert "the file size limit was reached" in result.stderr


@pytest.mark.linux
@BOTH_WALLS
def test_the_gate_makes_no_copy_past_the_file_size(box):
    """A file that has a name outside is copied before it is changed."""
    box.configure(limits={"file_size": "100K"})
    for name, size in (("small", 50_000), ("large", 500_000)):
        os.link(box.write(box.outside / name, bytes(size)), box.path(name))
    assert box.shell("chmod 600 small && echo small; chmod 600 large && echo large").stdout == "small\n"
    assert {path.name: path.stat().st_nlink for path in box.workspace.iterdir()} == {"small": 1, "large": 2}
    assert box.path("large").stat().st_size == 500_000


@needs_cgroup
@BOTH_WALLS
def test_out_of_memory_kills_hit_commands_though_each_is_smaller_than_the_reaper(box):
    box.configure(limits={"memory": "40M"})
    script = """
        for i in $(seq 16); do (head -c 4000000 /dev/zero; sleep 3) | tail >/dev/null & done
        wait; echo survived
    """
    result = box.shell(script)
    assert result.ok() == "survived\n" and "the kernel killed a process" in result.stderr


@needs_cgroup
@pytest.mark.machines("plain")
def test_temporary_files_count_as_memory(box):
    box.configure(limits={"memory": "60M"})
    assert box.shell("head -c 10000000 /dev/zero > /dev/shm/small").returncode == 0
    result = box.shell("exec head -c 150000000 /dev/zero > /dev/shm/large")
    assert result.returncode == 137 and reached(box) == {"memory"}


@needs_cgroup
@pytest.mark.once
def test_a_cgroup_that_pinfold_has_to_itself_is_used_and_left_as_it_was(box):
    Path(CGROUP, "cgroup.subtree_control").write_text("+memory +pids")
    (scope := Path(CGROUP, "scope")).mkdir()
    try:
        delegate(box, scope)
        box.configure(limits={"memory": "60M"})
        enter = ("sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', scope)
        command = box.command(PYTHON, "-c", "data = b'x' * (150 << 20)")
        result = box.native(*enter, *command, env={"PINFOLD_CGROUP": None})
        assert result.returncode == 137 and "the kernel killed a process" in result.stderr
        assert not list(scope.glob("pinfold-*"))
    finally:
        scope.rmdir()


@pytest.mark.once
def test_the_smallest_applies_and_policy_says_how(box):
    user = box.write("~/.config/pinfold/config.toml", 'limits.memory = "1G"')
    box.policy(limits={"memory": "8G"})
    shown = json.loads(box.pinfold("policy", "--json").ok())["limits.memory"]
    assert (shown["limit"], shown["source"]) == ("1G", str(user))
    assert shown["held_by"] in (("cgroup",) if CGROUP else ("rlimit", "sampling")) and shown["covers"]


@pytest.mark.once
@pytest.mark.promise(5)
def test_a_named_cgroup_that_is_none_stops_the_run(box):
    box.configure(limits={"memory": "1G"})
    result = box.run("echo", "ran", env={"PINFOLD_CGROUP": box.outside})
    assert (result.returncode, result.stdout) == (125, "") and "cannot take a run" in result.stderr
