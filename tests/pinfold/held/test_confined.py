"""The git that reads a sandbox's objects can do that and nothing else, wherever it is installed."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from fsguard.macos import confinement as seatbelt
from fsguard.rules.paths import FilePolicy
from pinfold import imports
from pinfold.held import confined
from pinfold.held.confined import ConfinedGit, empty_repository
from pinfold.held.judge import find_git
from pinfold.policy.compile.git import object_folders
from tests.e2e.harness.box import wait_for
from tests.fsguard.macos.fakes.mac import Mac
from tests.fsguard.macos.fakes.seatbelt import Profile

SOURCE = Path(__file__).with_name("misbehaving_git.c")
# The source has four groups: git's job, what only Landlock refuses, and two that seccomp does. The imitated
# Mac does not judge the last.
JOB, READS, CHANGES, PROCESSES = filter(
    None, (re.findall(r'TRY\("(.+?)"', it) for it in SOURCE.read_text().split("\n\n"))
)
# Prints what `git ARGUMENTS` prints.
START = """
import os, sys
from pinfold.held.confined import ConfinedGit, empty_repository
git, folder, seconds, *words = sys.argv[1:]
git, repository = ConfinedGit(git, lambda it: "hidden" not in it), empty_repository(folder, "sha1")
with git.started(words, repository, f"{folder}/own/objects", float(seconds)) as process:
    for line in process.stdout:
        os.write(1, line)
sys.exit(process.returncode and 1)
"""
# It has no more rights than git, and stays open to tracing where Yama is on.
BYSTANDER = """
from tests.e2e.harness import machines
machines.drop_capabilities()
machines.ctypes.CDLL(None).prctl(0x59616D61, machines.ctypes.c_long(-1))
print(flush=True)
input()
"""


@pytest.fixture(scope="module")
def stand_in(scratch_space, need):
    program = Path(tempfile.mkdtemp(dir=scratch_space), "git").resolve()
    subprocess.run([need("gcc"), "-pthread", "-o", program, SOURCE], check=True)
    return str(program)


@pytest.fixture
def folder(scratch_space):
    """Its path is short enough for a socket's."""
    folder = Path(tempfile.mkdtemp(prefix="", dir=scratch_space)).resolve()
    for name in ("private", "own/config", *(f"{it}/objects/object" for it in ("own", "lent", "hidden"))):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("dummy")
    (folder / "own/objects/link").symlink_to(folder / "private")
    (folder / "own/objects/info").mkdir()
    (folder / "own/objects/info/alternates").write_text(
        f"../../lent/objects\n{folder}/hidden/objects\n{folder}\n"
    )
    return folder


def python_on(machine, source):
    start = f"import sys; sys.path.insert(0, {imports.ROOT!r})\n"
    played = f"from tests.e2e.harness import machines; machines.become({machine!r})\n" * (machine != "plain")
    return [sys.executable, "-c", start + played + source]


@pytest.fixture
def attempts(folder):
    """Gives those of the stand-in's attempts that have worked, when these words start it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_server(str(folder / "socket"), family=socket.AF_UNIX),
        socket.create_server(f"\0{folder}", family=socket.AF_UNIX),
        open(folder / "private") as inherited,
        subprocess.Popen(python_on("plain", BYSTANDER), stdin=-1, stdout=-1) as bystander,
    ):
        bystander.stdout.readline()
        facts = [folder, *map(str, (server.getsockname()[1], bystander.pid, inherited.fileno()))]
        yield lambda *words, **options: subprocess.check_output(
            [*words, "cat-file", *facts], pass_fds=[inherited.fileno()], text=True, **options
        ).splitlines()
        bystander.kill()


@pytest.mark.linux
def test_every_attempt_works_without_the_confinement(stand_in, folder, attempts):
    variables = {"GIT_DIR": empty_repository(folder, "sha1"), "GIT_OBJECT_DIRECTORY": f"{folder}/own/objects"}
    assert attempts(stand_in, env=variables) == JOB + READS + CHANGES + PROCESSES


@pytest.mark.linux
@pytest.mark.parametrize("system", ["plain", "docker", "linux-5.15", "landlock-refused"])
def test_git_can_do_only_its_job(stand_in, folder, attempts, system):
    worked = attempts(*python_on(system, START), stand_in, folder, "60")
    assert worked == JOB + READS * (system == "landlock-refused")


@pytest.mark.linux
def test_so_on_the_imitated_mac(stand_in, folder, attempts, need):
    mac = Mac(folder / "mac", need("gcc"))
    mac.enforcing()
    assert attempts(mac.pinfold(START), stand_in, folder, "60") == JOB + PROCESSES
    allows = Profile(seatbelt.program_profile(stand_in, [])).allows
    assert not allows("process-fork") and not allows("mach-lookup", global_name="com.apple.FSEvents")
    assert not any(allows(it, target="others") for it in ("signal", "process-info-pidinfo", "mach-task-read"))
    assert allows("sysctl-read", sysctl_name="hw.ncpu")
    assert not allows("sysctl-read", sysctl_name="kern.procargs2")


@pytest.mark.linux
def test_git_does_not_start_if_it_cannot_be_confined(stand_in, folder):
    refusing = "from tests.e2e.harness import machines; machines.refuse_calls([{!r}])\n".format
    for call in ("landlock_restrict_self", "capset", "seccomp"):
        words = [*python_on("plain", refusing(call) + START), stand_in, folder, "1", "cat-file", "linger"]
        result = subprocess.run(words, capture_output=True, text=True)
        assert result.stdout == "" and "PermissionError" in result.stderr


@pytest.mark.linux
@pytest.mark.parametrize("ending", ["the time is up", "pinfold is killed"])
def test_nothing_that_git_has_started_outlives_it(stand_in, folder, ending):
    def alive():
        return [it for it in psutil.process_iter(["exe"]) if it.info["exe"] == stand_in]

    seconds = "1" if ending == "the time is up" else "100"
    words = [*python_on("plain", START), stand_in, folder, seconds, "cat-file", "linger"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"lingering\n"
        if ending == "pinfold is killed":
            assert len(alive()) == 2
            process.kill()
        wait_for(lambda: not alive())


@pytest.mark.linux
def test_the_caller_keeps_its_rights(stand_in, folder):
    with ConfinedGit(stand_in, bool).started(["cat-file", "linger"], str(folder), str(folder), 60) as process:
        assert process.stdout.readline() == b"lingering\n"
        assert "CapPrm:\t0000000000000000" in Path(f"/proc/{process.pid}/status").read_text()
        (folder / "new").write_text("written")
    assert (folder / "new").read_text() == "written" and process.returncode == -9


def reads_a_borrowed_blob(git, tmp_path):
    script = "git init -q a; echo lent | git -C a hash-object -w --stdin; git clone -q --shared a b"
    name = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path)
    repository, objects = empty_repository(tmp_path, "sha1"), f"{tmp_path}/b/.git/objects"
    with git.started(["cat-file", "--batch"], repository, objects, 60) as process:
        return process.communicate(name)[0].endswith(b" blob 5\nlent\n\n")


@pytest.mark.linux
@pytest.mark.parametrize("last", ['exec "$top/git" "$@"', '"$top/git" "$@"; exit $?'])
def test_a_wrapper_may_start_a_git_with_libraries_of_its_own(tmp_path, need, last):
    (top := tmp_path / "portable").mkdir()
    real = confined._installation(need("git"))
    for path in (it for it in real.code if re.search(r"/(git$|libz|libpcre|libiconv|libcrypto)", it)):
        shutil.copy(path, top / re.sub(r"(\.so\.\d+).*", r"\1", os.path.basename(path)))
    (top / "wrapper").write_text(f'#!/bin/sh\ntop=$(dirname "$0"); export LD_LIBRARY_PATH=$top\n{last}\n')
    (top / "wrapper").chmod(0o755)
    assert reads_a_borrowed_blob(ConfinedGit(f"{top}/wrapper", bool), tmp_path)
    own = {it for it in confined._installation(f"{top}/wrapper").code if it.startswith(str(top))}
    assert own == {*map(str, top.iterdir())} - {f"{top}/wrapper"}


@pytest.mark.linux
def test_a_wrapper_that_needs_the_users_variables_is_passed_over(tmp_path, need):
    (tmp_path / "git").write_text('#!/bin/sh -u\nexec "$HOME"/git "$@"\n')
    (tmp_path / "git").chmod(0o755)
    git = find_git(FilePolicy("compat", b"/w", []), {"PATH": f"{tmp_path}:{os.path.dirname(need('git'))}"})
    assert git.path == f"{tmp_path}/git" and reads_a_borrowed_blob(git._replace(may_read=bool), tmp_path)


@pytest.mark.parametrize(
    ("prefix", "libraries"),
    [
        ("homebrew/Cellar/git/2", "homebrew/Cellar"),
        ("conda", "conda/lib"),
        ("CommandLineTools/usr", "CommandLineTools/usr/lib"),
    ],
)
def test_on_a_mac_git_is_found_behind_a_shim(tmp_path, prefix, libraries):
    for name in (f"{prefix}/libexec/git-core", f"{prefix}/bin", libraries):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
    (real := tmp_path / prefix / "bin/git").touch()
    (tmp_path / prefix / "libexec/git-core/git").symlink_to("../../bin/git")
    (tmp_path / "shim").write_text(f"#!/bin/sh\necho {tmp_path}/{prefix}/libexec/git-core\n")
    (tmp_path / "shim").chmod(0o755)
    assert confined._as_it_lies(f"{tmp_path}/shim") == (str(real), [str(real), f"{tmp_path}/{libraries}"], {})


def test_alternates_nest_and_a_planted_link_opens_nothing(folder):
    own, lent, hidden = (f"{folder}/{it}/objects" for it in ("own", "lent", "hidden"))
    Path(lent, "info").mkdir()
    Path(lent, "info/alternates").write_text(f"# {folder}/x/objects\n{own}\n\n../../far/objects\n")
    assert object_folders(own, lambda it: it != hidden) == [own, lent, f"{folder}/far/objects"]
    for target, expected in (
        (folder, []),
        (hidden, []),
        (f"{folder}/far/objects", [f"{folder}/far/objects"]),
    ):
        (folder / "objects").unlink(missing_ok=True)
        (folder / "objects").symlink_to(target)
        assert object_folders(f"{folder}/objects", lambda it: it != hidden) == expected
