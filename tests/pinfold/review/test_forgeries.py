"""An object that is not what its name says is noticed, however it is stored. Git's own work is not."""

import os
import subprocess
import sys
import threading
import zlib

import pytest

from pinfold.held.confined import ConfinedGit
from pinfold.review import forgeries
from pinfold.undo.entries import Change, FileState

SWAP = "l() { echo .git/objects/$(git rev-parse $1 | sed 's,..,&/,'); }; cp -f $(l :b) $(l :a)"
DAMAGE = "for it in %s; do chmod +w $it; printf xxxx | dd of=$it bs=1 seek=%d conv=notrunc status=none; done"


@pytest.fixture(params=["sha1", "sha256"])
def shell(request, tmp_path, need):
    need("git")
    (tmp_path / ".gitconfig").write_text("[user]\nname = Tester\nemail = tester@ok.test\n")

    def run(script):
        environ = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
        return subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=environ, text=True)

    run(f"git init -q --object-format={request.param}; echo a >a; echo b >b; git add a b; git commit -qm A")
    return run


@pytest.fixture
def passes(tmp_path, need):
    """Whether nothing is in doubt after a run that has added these files, or all in the git folder."""

    def check(*paths, meanwhile=lambda: None):
        paths = paths or (tmp_path / ".git").rglob("*")
        changes = [Change(str(it), None, FileState(it.lstat().st_mode)) for it in paths]
        meanwhile()
        found = list(forgeries.in_doubt(changes, ConfinedGit(need("git"), bool), {"HOME": str(tmp_path)}))
        assert found in ([], [f"{tmp_path}/.git"])
        return not found

    return check


def loose(tmp_path, shell, *paths):
    names = (shell(f"git rev-parse :{it}").strip() for it in paths)
    return [tmp_path / ".git/objects" / it[:2] / it[2:] for it in names]


def rewrite(path, data):
    path.unlink()
    path.write_bytes(zlib.compress(data))


@pytest.mark.parametrize(
    ("script", "is_sound"),
    [
        ("head -c 3000000 /dev/zero >c; git add c; git commit -qm C", True),
        ("git gc -q; git multi-pack-index write", True),
        (SWAP, False),
        ("git repack -qa; " + SWAP, False),
        (DAMAGE % (".git/objects/??/*", 0), False),
        (DAMAGE % (".git/objects/??/*", 12), False),
        ("git gc -q; " + DAMAGE % (".git/objects/pack/*.idx", 1040), False),
        ("git gc -q; " + DAMAGE % (".git/objects/info/commit-graph", 1115), False),
        ("git replace :a :b", False),
        ("echo ../../other >.git/objects/info/alternates", False),
        ("mv .git/objects other; ln -s ../other .git/objects", False),
    ],
)
def test_what_a_run_has_left_among_the_objects(shell, passes, script, is_sound):
    shell(script)
    assert passes() == is_sound


def test_only_the_runs_objects_are_read_and_they_may_have_been_packed_since(tmp_path, shell, passes):
    shell("echo c >c; git add c; git commit -qm C")
    older, added = loose(tmp_path, shell, "a", "c")
    sound = zlib.decompress(older.read_bytes())
    rewrite(older, b"blob 2\0x\n")
    assert passes(added) and not passes(added, older)
    rewrite(older, sound)
    assert passes(added, meanwhile=lambda: shell("git gc -q")) and not added.exists()


def test_one_object_cannot_answer_for_the_next(tmp_path, shell, passes):
    shell("seq 100 >a; git add a")
    first, second = loose(tmp_path, shell, "a", "b")
    assert passes(first, second)
    answer = f"\n{second.parent.name}{second.name} blob 2\nb\n".encode()
    rewrite(first, zlib.decompress(first.read_bytes()) + answer)
    rewrite(second, b"blob 2\0x\n")
    assert not passes(first, second)


@pytest.mark.parametrize("shell", ["sha1"], indirect=True)
@pytest.mark.heavy
def test_a_blob_may_be_larger_than_git_may_allocate(tmp_path, shell, passes):
    shell("truncate -s 260M c; git add c")
    assert passes(*loose(tmp_path, shell, "c"))
    shell("git -c core.bigFileThreshold=1m repack -qad")
    assert passes()


def test_objects_are_in_doubt_if_no_git_can_check_them(tmp_path, shell, passes, need):
    paths = loose(tmp_path, shell, "a")
    changes = [Change(str(it), None, FileState(it.lstat().st_mode)) for it in paths]
    assert passes(*paths)
    for git in (None, ConfinedGit(need("false"), bool), ConfinedGit(f"{tmp_path}/absent", bool)):
        assert list(forgeries.in_doubt(changes, git, {"HOME": str(tmp_path)})) == [f"{tmp_path}/.git"]


@pytest.mark.parametrize("refused", ["Timer", "Thread"][: 1 + (sys.platform == "linux")])
def test_objects_are_in_doubt_if_no_thread_can_start(tmp_path, shell, passes, monkeypatch, refused):
    def start(thread, start=threading.Thread.start):
        if type(thread).__name__ == refused:
            raise RuntimeError("can't start new thread")
        start(thread)

    assert passes()
    monkeypatch.setattr(threading.Thread, "start", start)
    assert not passes()
