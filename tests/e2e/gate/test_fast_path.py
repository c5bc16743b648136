"""Once the gate has seen a folder, the C core serves the calls there. Nothing may differ then."""

import os
import re

import psutil
import pytest

from tests.e2e.harness.conversation import Conversation

pytestmark = [pytest.mark.linux, pytest.mark.machines("plain", "docker")]


def served(box, script):
    """How many of the script's calls the core served, and how many Python."""
    from fsguard.linux.kernel import features

    if (absence := features.probe().core_absence) == "kernel too old":
        pytest.skip(absence)
    told = box.python(script, env={"PINFOLD_C_CORE": "report"})
    assert told.ok() == "" and "saved outside" not in told.stderr
    return map(int, re.search(r"C core served (\d+) calls, and Python (\d+)", told.stderr).groups())


def test_the_c_core_serves_plain_calls_and_leaves_long_paths_to_python(box):
    script = """
        import os
        os.mkdir("new"), os.chdir("new")
        for number in range(500):
            open(str(number), "w").close()
        # Each length around the size of the core's buffers, as a relative and as an absolute path.
        os.makedirs(deep := "/".join(["d" * 199] * 19))
        os.makedirs(deep := deep + "/" + "d" * (3900 - len(os.path.abspath(deep)) or 1))
        for length in range(4070, 4120):
            for folder in (deep, os.path.abspath(deep))[: 1 + (length < 4095)]:
                path = f"{folder}/".ljust(length - len(os.getcwd()) * (folder == deep), "f")
                open(path, "w").close(), os.chmod(path, 0o600)
                os.rename(path, path + "g"), os.unlink(path + "g")
    """
    in_c, in_python = served(box, script)
    assert in_c > 500 and in_python > 80


def test_the_c_core_serves_plain_probes_and_leaves_a_folder_that_needs_a_record(box):
    box.write("old/file")
    script = """
        import errno, os
        os.unlink("old/file")
        tries = [("mkdir", "old"), ("mkdir", "old/no/new"), ("execv", os.path.abspath("none"), ["none"])]
        for (name, *arguments), code in [*zip(tries, (errno.EEXIST, errno.ENOENT, errno.ENOENT))] * 200:
            try:
                print(getattr(os, name)(*arguments))
            except OSError as error:
                assert error.errno == code
        os.mkdir("old/new")
    """
    in_c, in_python = served(box, script)
    assert in_c > 590 and in_python < 150 and os.listdir(box.path("old")) == ["new"]
    box.pinfold("undo", "--yes").ok()
    assert os.listdir(box.path("old")) == ["file"]


@pytest.mark.heavy
def test_the_c_core_serves_deep_paths_and_leading_dots(box):
    box.configure(filesystem={"deny_read": ["**/.env"]})  # So reads are gated on both walls.
    box.native("mkdir", "-p", "d/" * 800, "a/b", "a/shut").ok()
    script = """
        import os, subprocess
        subprocess.run(["rm", "-r", "d"], check=True), os.chdir("a/b")
        for number in range(200):
            open(f"../../a/{number}", "w").close()
            assert str(number) in os.listdir("..") and not os.listdir(".")
        os.chdir("../shut"), os.chmod(".", 0o600)
        for path in (".", "..", "../0"):
            try:
                print(path, os.open(path, os.O_RDONLY))
            except PermissionError:
                pass
    """
    in_c, in_python = served(box, script)
    assert in_c > 2000 and in_python < 400 and not box.path("d").exists()


@pytest.mark.promise(9)
def test_the_c_core_serves_plain_new_files_in_older_folders_and_undo_removes_them(box):
    for name in ("old/mine", "old/again", "old/node_modules/x", "old/target/CACHEDIR.TAG", "tagged/mine"):
        box.write(name, "mine")
    script = """
        import os
        os.unlink("old/again"), os.mkdir("tool")
        names = ["old/again", "old/node_modules/new", "old/target/new", "tool/out", "tool/CACHEDIR.TAG"]
        for name in [*(f"old/{number}" for number in range(1000)), *names, "tagged/CACHEDIR.TAG", "old/mine"]:
            with open(name, "w") as file:
                file.write("run")
        open("old/500", "w").close(), os.rename("old/501", "old/502"), os.unlink("old/503")
    """
    _, in_python = served(box, script)
    assert in_python < 500
    box.shell("rm tagged/mine").ok()
    for number in "12":
        box.pinfold("undo", "--yes", "--run", number).ok()
    assert sorted(os.listdir(box.path("old"))) == ["again", "mine", "node_modules", "target"]
    assert [box.read(name) for name in ("old/again", "old/mine", "tagged/mine")] == ["mine"] * 3
    assert [box.read(name) for name in ("old/node_modules/new", "old/target/new", "tool/out")] == ["run"] * 3


@pytest.mark.promise(9)
def test_the_c_core_serves_plain_removals_where_the_caller_means_them_and_undo_restores_each(box):
    times = {"zero": 0, "early": -1_500_000_000, "late": 4_000_000_000_000_000_001}
    kept = {f"{folder}/{name}": times.get(name, 10**18) for folder in "ab" for name in (*times, *range(150))}
    for name, time in {**kept, "a/linked": 1, "b/stays": 1}.items():
        box.write(name, name)
        os.utime(box.path(name), ns=(time, time))
    box.path("link").symlink_to("a")
    script = f"""
        import os
        for path in {sorted(kept, key=os.path.basename)}:
            folder, name = os.path.split(path)
            os.dup2(opened := os.open(folder, os.O_PATH), 50), os.close(opened)
            os.unlink(name, dir_fd=50)
            assert not os.path.exists(path)
        os.unlink("link/linked")
    """
    in_c, in_python = served(box, script)
    assert in_c > 250 and in_python < 150
    assert (os.listdir(box.path("a")), os.listdir(box.path("b"))) == ([], ["stays"])
    assert "link/" not in box.pinfold("diff").ok()
    # A kept file's name ends in its time. The core writes no sign, so one before 1970 is Python's.
    assert {int(it.name.split("_")[3]) for it in box.home.rglob("journals/*/*_*_*_*")} == {1, *kept.values()}
    box.pinfold("undo", "--yes").ok()
    assert {name: box.path(name).stat().st_mtime_ns for name in kept} == kept
    assert all(box.read(name) == name for name in (*kept, "a/linked"))


@pytest.mark.machines("plain")
def test_with_namespaces_the_c_core_serves_shared_memory(box):
    _, in_python = served(box, "for it in range(500): open(f'/dev/shm/{it}', 'w').close()")
    assert in_python < 250


def test_the_switch_leaves_the_c_core_unloaded(box):
    def is_loaded(switch):
        process = box.start("cat", env={"PINFOLD_C_CORE": switch})
        print("up", file=process.stdin, flush=True)
        assert process.stdout.readline() == "up\n"
        return any("fastpath/_core" in it.path for it in psutil.Process(process.pid).memory_maps())

    assert (is_loaded(None), is_loaded("off")) == (True, False)


@pytest.mark.promise(7)
def test_each_changed_file_is_logged_under_its_own_process(box):
    names = {program: [f"{program}-{number}" for number in range(300)] for program in ("touch", "mkdir")}
    box.shell(f"touch {' '.join(names['touch'])} & mkdir {' '.join(names['mkdir'])}; wait").ok()
    logged = {(each["process"][0]["arguments"][0], each["target"]) for each in box.records(kind="write")}
    assert logged == {(program, str(box.path(name))) for program in names for name in names[program]}


def test_a_new_umask_applies_to_the_very_next_file(box):
    script = """
        import os
        for number in range(200):
            os.umask(mask := (0o077, 0o022, 0o027)[number % 3])
            os.close(os.open(str(number), os.O_WRONLY | os.O_CREAT, 0o666))
            assert os.stat(str(number)).st_mode & 0o777 == 0o666 & ~mask
    """
    assert box.python(script).ok() == "" and len(os.listdir(box.workspace)) == 200


@pytest.mark.promise(2)
def test_a_denial_that_is_added_during_a_run_holds_in_a_folder_that_was_plain(box):
    box.policy()
    box.mkdir("docs")
    shell = Conversation(box)
    assert shell.run("touch docs/a docs/b docs/c")[0] == 0
    box.policy(filesystem={"deny_write": ["docs/d"]})
    box.pinfold("allow", "ok.test").ok()
    assert shell.run("touch docs/e docs/f docs/d")[0] != 0
    assert sorted(os.listdir(box.path("docs"))) == ["a", "b", "c", "e", "f"]


@pytest.mark.promise(2)
def test_links_and_shared_files_in_a_plain_folder_are_still_judged(box):
    original, key = box.write(box.outside / "store", "shared"), box.write("keys/a.pem", "dummy")
    os.link(original, box.path("linked"))
    box.symlink("door", box.outside)
    box.symlink("alias", key)
    box.configure(filesystem={"deny_read": ["*.pem"]})
    tries = {
        "warm": "[os.chmod('/proc/self/fd/%d' % os.open(it, os.O_RDWR | os.O_CREAT), 0o600) for it in 'abc']",
        "linked": "os.chmod('linked', 0o600); open('linked', 'w')",
        "door": "open('door/new', 'w')",
        "door's folder": "os.mkdir('door/new')",
        "alias": "open('alias')",
        "alias's mode": "os.chmod('alias', 0o666)",
        "by /proc": "os.chmod('/proc/self/fd/%d' % os.open('door/store', os.O_PATH), 0o666)",
        "dots": "open('keys/../keys/a.pem')",
        "into a rule": "os.rename('a', 'a.pem')",
    }
    assert box.attempt(tries) == dict.fromkeys(tries, "EACCES") | {"warm": "ok", "linked": "ok"}
    assert (original.read_text(), original.stat().st_mode & 0o777) == ("shared", 0o644)


@pytest.mark.machines("docker")
@pytest.mark.promise(2)
def test_another_runs_temp_folder_stays_closed_where_tmp_is_plain(box):
    box.configure(filesystem={"write": ["/tmp"]})
    other = Conversation(box)
    folder = other.run("echo dummy > $TMPDIR/note; echo $TMPDIR")[1].strip()
    tries = {
        "warm": "import tempfile; os.rmdir(tempfile.mkdtemp(dir='/tmp'))",
        "read": f"open('{folder}/note')",
        "write": f"open('{folder}/new', 'w')",
        "remove": f"os.unlink('{folder}/note')",
    }
    assert box.attempt(tries) == dict.fromkeys(tries, "EACCES") | {"warm": "ok"}
    assert other.run("cat $TMPDIR/*") == (0, "dummy\n")
    other.end()


@pytest.mark.promise(7)
def test_files_that_are_written_over_and_over_do_not_fill_the_log(box):
    script = """
        import time
        for _ in range(100):
            open("a", "w").close(), open("b", "w").close()
            time.sleep(0.015)
    """
    box.python(script).ok()
    counts = [each["count"] for each in box.records(kind="write", target=str(box.path("a")))]
    assert sum(counts) == 100 and len(counts) < 12


def test_a_file_that_is_probed_as_a_folder_is_not_logged_as_read(box):
    box.configure(audit={"reads": True})
    paths = {name: str(box.write(name)) for name in "abc"}
    tries = {"a": "open('a')", "b": "os.open('b', os.O_DIRECTORY)", "c": "open('c')"}
    assert box.attempt(tries) == {"a": "ok", "b": "ENOTDIR", "c": "ok"}
    logged = {each["target"] for each in box.records(kind="read")}
    assert [name for name in paths if paths[name] in logged] == ["a", "c"]


def test_a_signal_does_not_undo_a_change_of_umask(box):
    """`umask` cannot fail, so no program tries it again."""
    script = """
        import os, signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        os.umask(0)
        signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
        found = [os.umask(number % 64) for number in range(1, 20001)]
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(found == [number % 64 for number in range(20000)])
    """
    assert box.python(script).ok() == "True\n"
