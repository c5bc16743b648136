import os
import subprocess

import pytest

from pinfold.held.confined import ConfinedGit
from pinfold.policy.compile.git import find_repository
from pinfold.run import checkouts


@pytest.fixture
def follow(tmp_path, need):
    """Runs a script that changes the index alone, as Seatbelt leaves it. Gives what was put, and the rest."""

    def shell(script):
        start = "blob() { echo $1 | git hash-object -w --stdin; }; "
        subprocess.run(["sh", "-ec", start + script], cwd=tmp_path, check=True)

    def run(script, is_expected=True):
        put = []
        follower = checkouts.Follower(
            find_repository(str(tmp_path)),
            ConfinedGit(need("git"), bool),
            lambda _: True,
            lambda path: not path.endswith("closed"),
            lambda path, _, new: not put.append((os.path.basename(path), new and new.data)),
        )
        if is_expected:
            follower.expect(0)
        shell(script)
        return put, [os.path.basename(it) for it in follower.look()[1]]

    need("git")
    shell("git init -q; for it in a b c closed; do echo old >$it; done; git add .; echo mine >c")
    return run


def stage(*names):
    return "".join(f"git update-index --cacheinfo 100644,$(blob new),{it}; " for it in names)


def test_only_a_readable_file_that_is_as_the_index_had_it_follows(follow):
    found = follow(stage("a", "c", "closed") + "git rm -q --cached b")
    assert found == ([("a", b"new\n"), ("b", None)], ["c", "closed"])


def test_a_change_to_the_index_alone_moves_no_file(follow):
    assert follow(stage("a"), is_expected=False) == ([], [])


def test_a_conflict_and_a_path_outside_a_sparse_checkout_are_left(follow):
    conflict = r"printf '0 %040d\ta\n100644 %s 2\ta\n' 0 $(blob new) | git update-index --index-info; "
    assert follow(conflict + stage("b") + "git update-index --skip-worktree b") == ([], [])


def test_a_file_that_was_saved_since_the_last_look_is_left(follow, monkeypatch):
    monkeypatch.setattr(checkouts, "_changed_at", lambda _: 1 << 63)
    assert follow(stage("a")) == ([], [])


def test_a_file_is_behind_though_the_first_index_could_not_be_read(follow, tmp_path):
    (tmp_path / ".git/index").rename(tmp_path / ".git/real")
    (tmp_path / ".git/index").symlink_to("real")
    assert follow(stage("a") + "mv .git/real .git/index") == ([], ["a", "c", "closed"])


def test_a_commit_that_cannot_be_read_leaves_a_doubt(tmp_path, need):
    git = [need("git"), "-C", tmp_path, "-c", "user.name=A", "-c", "user.email=a@ok.test"]
    commit = ["commit", "-qm", "It", "--allow-empty"]
    for words in (["init", "-q"], commit):
        subprocess.run([*git, *words], check=True)
    repository = find_repository(str(tmp_path))
    followers = [
        checkouts.Follower(repository, it, bool, bool, max) for it in (ConfinedGit(git[0], bool), None)
    ]
    for words in (["switch", "-qc", "other"], commit):
        subprocess.run([*git, *words], check=True)
    assert [it.look() for it in followers] == [([], [])] * 2
    assert [it.doubt.endswith("cannot be read in full") for it in followers] == [False, True]


def test_a_head_that_is_a_link_tells_of_a_switch(follow):
    switch = "ln -sf refs/heads/other .git/HEAD; "
    assert follow(switch + stage("a"), is_expected=False) == ([("a", b"new\n")], [])
