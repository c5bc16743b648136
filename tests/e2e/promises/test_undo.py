"""Every run can be undone, from the journal that the gate keeps."""

import json
import os
import re

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.e2e.gate.test_differential import SEARCH, calls
from tests.e2e.harness import file_calls
from tests.e2e.harness.box import PYTHON
from tests.e2e.harness.undoing import MIB, STORE, state, undo

pytestmark = [pytest.mark.linux, pytest.mark.promise(9)]


PLAYER = """
import json, os, sys, file_calls
top = os.getcwd()
for number, sequence in enumerate(json.load(sys.stdin)):
    tree = file_calls.Tree.__new__(file_calls.Tree)
    os.umask(0o022)
    tree.root = os.fsencode(f"{top}/{number}")
    os.chdir(tree.root)
    access = [os.O_RDONLY, os.O_RDWR][number % 2]
    tree.slots = [os.open("d", os.O_RDONLY), os.open("f", access), file_calls.CLOSED]
    for call in sequence:
        tree.make(*call)
    for descriptor in set(tree.slots) - {file_calls.CLOSED}:
        os.close(descriptor)
"""
NAMES = st.tuples(
    st.just("cwd"), st.sampled_from(["f", "d", "e", "x", "y", "d/f", "d/d", "d/x", "e/f", "x/f", "e/y"])
)
# Calls that mostly succeed, so that files are moved, linked and changed in every order.
LIKELY = st.one_of(
    st.tuples(st.just("rename"), NAMES, NAMES, st.sampled_from([0, 0, 2])),
    st.tuples(st.just("unlink"), NAMES, st.sampled_from([0, 0, 0x200])),
    st.tuples(st.just("mkdir"), NAMES, st.just(0o755)),
    st.tuples(st.just("link"), NAMES, NAMES, st.just(0)),
    st.tuples(st.just("truncate"), NAMES, st.just(2)),
    st.tuples(st.just("open"), st.just(1), NAMES, st.just(os.O_CREAT | os.O_WRONLY), st.just(0o644)),
    st.just(("write", 1)),
)


@pytest.mark.timeout(120 + SEARCH)
@pytest.mark.parametrize(
    "core", ["report", pytest.param("off", marks=pytest.mark.machines("plain", "docker"))]
)
@pytest.mark.heavy
def test_undo_after_random_file_calls_gives_back_the_same_tree(box, core):
    # A hard link is made again though its twin has been recorded, or lies in a folder that cannot be listed.
    sequences = [
        [("unlink", ("cwd", "y"), 0), ("rename", ("cwd", "d"), ("cwd", "d"), 0)],
        [("unlink", ("cwd", "y"), 0), ("fchmod", 0, 0o300)],
    ]

    @settings(
        max_examples=SEARCH or 60,
        derandomize=not SEARCH,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(calls | LIKELY, min_size=15, max_size=40))
    def collect(sequence):
        sequences.append(sequence)

    collect()
    for number in range(len(sequences)):
        for name in ("f", "d/f", "d/d/f", "d/y"):
            box.write(f"{number}/{name}", f"{number}/{name}", 0o640)
        os.truncate(box.path(f"{number}/d/f"), 1 << 16)
        os.link(box.path(f"{number}/d/y"), box.path(f"{number}/y"))
        box.mkdir(f"{number}/e")
        for name, target in {"l": "f", "k": "d", "n": "x", "d/l": "../k"}.items():
            box.symlink(f"{number}/{name}", target)
    box.provide(file_calls)
    before = state(box.workspace)
    box.run(PYTHON, "-Bc", PLAYER, input=json.dumps(sequences), env={"PINFOLD_C_CORE": core}).ok()
    after = state(box.workspace)
    assert sum(before.get(path) != after.get(path) for path in before | after) > 2 * len(sequences)
    for words, expected in (((), before), (("--run", "2"), after), ((), before)):
        result, found = undo(box, *words), state(box.workspace)
        wrong = [path for path in found | expected if found.get(path) != expected.get(path)]
        assert not wrong, f"{words} {wrong} {result.stderr} {sequences[int(wrong[0].split('/')[0])]}"
        result.ok()
    assert box.denials(rule="undo") == []


def test_history_ignored_files_and_other_writable_paths_come_back(box, need):
    git = [need("git"), "-c", "user.name=Tester", "-c", "user.email=tester@example.com"]
    box.write(".gitignore", "data\n")
    box.write("vendor/lib/code", "code")
    box.write("vendor/lib/node_modules/carried")
    box.write("vendor/target/CACHEDIR.TAG")
    for folder in (".", "vendor/lib"):
        box.native(
            "sh", "-ec", '"$@" init -q; "$@" commit -qm first --allow-empty', "sh", *git, cwd=folder
        ).ok()
    for number in range(40):
        box.write(f"data/{number}", str(number))
    box.write("small", "small")
    box.write("old/__pycache__/rebuilt.pyc")
    os.truncate(box.write("sparse", "start"), 8 * MIB)
    box.write(box.outside / "notes", "mine")
    before = state(box.workspace), state(box.outside)
    script = """
        rm -rf .git/objects .git/refs data old; mv vendor moved; git config user.name Other
        echo more >> sparse; truncate -s 2G small; echo theirs > "$1/notes"
    """
    result = box.shell(
        script, box.outside, options=["--allow-write", box.outside], env={"PINFOLD_C_CORE": "report"}
    )
    assert re.search(
        r"3 files changed, \d+ deleted, .* in \.git\. .*pinfold diff.*pinfold undo", result.stderr
    )
    shown = box.pinfold("diff").ok()
    del before[0]["old/__pycache__"], before[0]["old/__pycache__/rebuilt.pyc"]
    assert "deleted data/7\n" in shown and "-mine" in shown and "+theirs" in shown
    undo(box).ok()
    assert (state(box.workspace), state(box.outside)) == before
    assert box.path("data/7").stat().st_nlink == 1
    box.native(*git, "fsck").ok()


def test_what_tools_rebuild_is_left_out_and_is_no_way_to_lose_a_file(box):
    for name in (
        "node_modules/a/index.js",
        "target/CACHEDIR.TAG",
        "target/out",
        "a/file",
        "b/file",
        "c/file",
        *("venv/pyvenv.cfg", "venv/lib/module.py", "project/pyvenv.cfg", "project/source.py"),
    ):
        box.write(name, name)
    script = 'rm -r node_modules/a target/out venv/lib; mkdir .venv; touch ~/.x "$TMPDIR/x" .venv/x'
    assert box.shell(script).stderr == "" and "no journal" in box.pinfold("diff").stderr
    before = state(box.workspace)
    script = """
        touch a/CACHEDIR.TAG; rm -r a project/source.py
        touch node_modules/1 node_modules/2; mv b node_modules; rm -r node_modules/*
        mkdir new; touch new/1 new/2; mv c new; echo lost > new/c/file; rm -r new
    """
    box.shell(script).ok()
    undo(box).ok()
    assert state(box.workspace) == before
    box.configure(snapshot={"enabled": False})
    assert box.shell("rm a/file").stderr == ""
    box.shell("rm b/file", options=["--snapshot"]).ok()
    undo(box).ok()
    assert [box.path(f"{name}/file").exists() for name in "ab"] == [False, True]


def test_a_tag_that_a_run_has_planted_exempts_nothing_later(box):
    for name in ("a/file", "b/file", "c/file"):
        box.write(name, name)
    script = """
        touch a/CACHEDIR.TAG; mv a moved
        mkdir new tool; touch new/pyvenv.cfg new/tag tool/CACHEDIR.TAG tool/out
        mv new/tag b/pyvenv.cfg; mv c new
    """
    box.shell(script).ok()
    before = state(box.workspace)
    box.shell("rm moved/file b/file new/c/file tool/out").ok()
    undo(box).ok()
    del before["tool/out"]
    assert state(box.workspace) == before


@pytest.mark.promise(4)
def test_the_tree_cannot_change_what_is_kept_nor_steer_the_undo(box):
    for name in ("written", "read", "linked", "folder/file", "stamped", box.outside / "file"):
        box.write(name, "mine")
    os.link(box.path("linked"), box.path("twin"))
    before = state(box.workspace), state(box.outside)
    source = """
        import os, shutil, sys
        written, read = os.open("written", os.O_WRONLY), os.open("read", os.O_RDONLY)
        for name in ("written", "read", "linked"):
            os.unlink(name)
        os.write(written, b"lost")
        os.write(os.open(f"/proc/self/fd/{read}", os.O_WRONLY), b"lost")
        assert [os.stat(it).st_nlink for it in (written, read, "twin")] == [0, 0, 1]
        open("twin", "w").write("lost")
        old = os.stat("stamped")
        with open("stamped", "w") as file:
            file.write("lost")
        os.utime("stamped", ns=(old.st_atime_ns, old.st_mtime_ns))
        shutil.rmtree("folder")
        os.symlink(sys.argv[1], "folder")
        try:
            print(os.listdir(sys.argv[2]))
        except OSError:
            print("closed")
    """
    assert (
        box.python(source, box.outside, box.path(STORE), options=["--mode", "permissive"]).ok() == "closed\n"
    )
    undo(box, "folder/file").ok()
    for _ in range(2):
        undo(box).ok()
        assert (state(box.workspace), state(box.outside)) == before
