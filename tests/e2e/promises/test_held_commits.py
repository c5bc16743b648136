"""What a run leaves in git, without writing the file, is named and never becomes the user's."""

import pytest

from tests.e2e.features.test_review import answer, waiting
from tests.e2e.promises.test_held import PLANT, TASKS, failing, held, outside, repository  # noqa: F401

pytestmark = [pytest.mark.linux, pytest.mark.promise(10), pytest.mark.once]

STAGE = "git update-index --add --cacheinfo 100644,$(echo planted | git hash-object -w --stdin),%s"


@pytest.mark.heavy
def test_a_forged_index_makes_review_offer_no_path_outside_the_checkout(box):
    stage = "; ".join(STAGE % f"{it}/.envrc" for it in ("aa", "bb"))
    box.shell(f"{stage}; sed -i s,aa/.envrc,../.envrc, .git/index").ok()
    assert list(held(box)) == ["bb/.envrc"]


def test_what_a_run_has_only_staged_stays_its_own_though_the_user_commits_it(box):
    outside(box, "git switch -qc other; echo A=1 >.envrc; git add -A; git commit -qm Own; git switch -q main")
    box.write(".mcp.json", "the user's\n")
    said = box.shell(f"git add -A; git restore -S -s other .envrc; {STAGE % TASKS}; {STAGE % 'notes'}").stderr
    assert f"held, and not applied: {TASKS}\n" in said and "staged" in held(box)[TASKS].reason
    outside(box, "git commit -qm Unread; rm .mcp.json")
    lines = [f"git checkout -q {it}" for it in (".envrc", ".mcp.json", "notes", TASKS)]
    assert failing(box, lines) == lines[3:] and box.read(TASKS) == "mine\n"


@pytest.mark.heavy
def test_a_submodules_commit_a_far_packed_ref_and_a_partial_clone_are_named(box):
    outside(
        box,
        """
        git clone -q . ~/library; git submodule -q add ~/library inner; git commit -qm Inner
        seq -f "$(git rev-parse HEAD) refs/heads/a%05g" 20000 >.git/packed-refs
        """,
    )
    script = "(cd inner; plant one); plant two; git pack-refs --all; git clone -q --filter=blob:none . new"
    said = box.shell(PLANT + script).stderr
    assert f"after a checkout: inner/{TASKS} in one, {TASKS} in two\n" in said
    assert "will start by itself: new/.git/config\n" in said


def test_what_a_later_commit_takes_out_again_is_named_unless_it_is_the_users(box):
    outside(box, f"echo again >{TASKS}; git commit -qam Again")
    script = """
        plant between; git branch -f between $(git commit-tree -p between -m Back HEAD^{tree})
        git branch own $(git commit-tree -p $(git commit-tree -p HEAD -m Old HEAD~^{tree}) -m New HEAD^{tree})
    """
    assert f"after a checkout: {TASKS} in between\n" in box.shell(PLANT + script).stderr
    assert "+planted" in waiting(box)["commit between"]["diff"]


def test_an_undo_of_the_run_takes_back_what_review_has_applied(box):
    def apply_all():
        return [answer(box, it, "apply").ok() for it in waiting(box).values()]

    box.shell(f"echo more >>web/index.html; echo new | tee {TASKS} .mcp.json")
    assert all("pinfold undo --run 1" in it for it in apply_all()) and box.read(TASKS) == "new\n"
    box.quickly("undo", "--yes").ok()
    assert outside(box, "git status -s") == ""
    box.quickly("undo", "--yes", "--run", "2").ok()
    assert [box.read(it) for it in (TASKS, ".mcp.json")] == ["new\n"] * 2
    # This run changes nothing, and so has no journal.
    box.shell(f"rm .mcp.json; echo newer | tee {TASKS}")
    assert len(apply_all()) == 2 and not box.path(".mcp.json").exists()
    box.quickly("undo", "--yes").ok()
    assert [box.read(it) for it in (TASKS, ".mcp.json")] == ["new\n"] * 2


@pytest.mark.heavy
def test_what_cannot_be_read_of_an_index_or_a_commit_is_named(box):
    outside(box, "for it in fifo moved long; do git clone -q . $it; done")
    script = f"""
        (cd fifo; {STAGE % ".envrc"}; mkdir -p .git/worktrees/w; mkfifo .git/worktrees/w/index)
        (cd long; {STAGE % "$(printf %070000d 0)"}; {STAGE % ".envrc"})
        (cd moved; {STAGE % ".claude/skills/vendor/SKILL.md"}); mv moved away
        loose() {{ echo .git/objects/$(git rev-parse $1 | sed 's,..,&/,'); }}
        plant real; tree=$(printf '100644 blob %s\\tx' $(git rev-parse :{TASKS}) | git mktree)
        git branch forged $(git commit-tree -m Forged $tree); cp -f $(loose real^{{tree}}) $(loose $tree)
        git branch -qD real
    """
    said = box.shell(PLANT + script).stderr
    assert f"committed in {box.path('fifo/.git')}, {box.path('long/.git')} could be checked" in said
    assert "objects in .git are forged" in said and "checkout: what could not be read of forged\n" in said
    assert list(held(box)) == ["away/.claude/skills/vendor/SKILL.md"]


@pytest.mark.machines("plain", "docker", "linux-5.15")
def test_commits_that_a_clone_borrows_are_the_users(box):
    outside(
        box,
        f"""
        git switch -qc other; echo theirs >{TASKS}; git commit -qam One; git switch -q main
        git clone -q --bare . ~/library; rm -rf .git/objects/??
        echo ~/library/objects >.git/objects/info/alternates
        """,
    )
    work = f"git switch -q other; cat {TASKS}; seq 9 >a; git add a; git commit -qm A; git gc -q"
    result = box.run("sh", "-ec", f"{work}; git commit -q --allow-empty -m Loose")
    assert result.ok() == "theirs\n" and "forged" not in result.stderr and "could" not in result.stderr
