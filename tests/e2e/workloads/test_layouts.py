"""Work goes on where a project is not one plain folder: behind a link, or with parts that lie elsewhere."""

import re
import shlex

import pytest

from tests.e2e.workloads.test_git import inside, outside, repository  # noqa: F401

pytestmark = [pytest.mark.linux, pytest.mark.heavy, pytest.mark.machines("plain", "docker")]


def test_a_workspace_keeps_the_name_by_which_the_user_came(box):
    box.write("notes", "mine\n")
    box.write("~/src/other/notes", "closed\n")
    link = box.symlink("~/src/project", box.workspace)
    script = f"pwd; cat {link}/notes; ! cat {link.parent}/other/notes"
    assert inside(box, script, env={"PWD": link}) == f"{link}\nmine\n"
    assert inside(box, "pwd", env={"PWD": link.parent / "other"}) == f"{box.workspace}\n"


@pytest.mark.parametrize(
    "layout",
    [
        "git clone -q --shared ~/main ~/between; git clone -q --shared ~/between .",
        "git clone -q --separate-git-dir ~/'a [1].git' ~/main .",
        "git clone -q ~/main .; mv .git ~/moved; ln -s ~/moved .git",
        "git -C ~/main submodule -q add ~/library inner; git -C ~/main commit -qm Inner; "
        "git clone -q --reference ~/main --recurse-submodules file://$HOME/main .",
    ],
    ids=["shared", "separate", "linked", "submodules"],
)
def test_one_pasted_line_opens_the_parts_of_a_repository_that_lie_elsewhere(box, layout):
    outside(box, f"rm -rf .git; git clone -q ~/library ~/main; {layout}")
    work = "git show HEAD:code; echo more >>code; git commit -qam More; git gc -q; git status >&2"
    (line,) = re.findall(r"set it up so: `(.*)`", box.pinfold("init").stderr)
    before = box.run("sh", "-ec", work)
    assert before.returncode and not before.stdout and line in before.stderr
    box.pinfold(*shlex.split(line)[1:]).ok()
    after = box.run("sh", "-ec", work)
    assert after.ok() == "code\n" and "set it up" not in after.stderr and "blocked" not in after.stderr
    assert box.shell("cat ~/main/code").returncode
    assert box.shell("cp code $(git rev-parse --git-path hooks/pre-commit)").returncode


def test_alternates_that_a_run_has_written_open_nothing(box):
    outside(box, "git clone -q ~/library ~/main")
    inside(box, f"printf '%s\\n' {box.home}/main/.git/objects {box.home}/main >.git/objects/info/alternates")
    said = box.pinfold("init").stderr
    assert f"--local --read {box.home}/main/.git/objects`" in said
    result = box.shell(f"echo ran; ls {box.home}/main/.git/objects")
    assert result.returncode and result.stdout == "ran\n"


def test_go_does_not_quietly_build_without_the_workspace_file_above(box, need):
    need("go")
    box.write("go.mod", "module ok.test/a\ngo 1.18\n")
    above = box.write(box.root / "go.work", "go 1.18\nuse ./workspace\n")
    result = box.run("go", "list", "-m")
    assert result.returncode and f"pinfold allow --read {above}\n" in result.stderr
    assert box.run("go", "env", "GOWORK", options=["--allow-read", above]).ok() == f"{above}\n"


def test_housekeeping_in_a_linked_worktree_is_no_block(box):
    outside(box, "git worktree add -q ~/linked; mkdir .git/empty")
    assert "blocked" not in box.run("git", "gc", "-q", cwd="~/linked").stderr
    assert not box.path(".git/refs/heads/linked").exists()
    said = box.run("rmdir", box.path(".git/empty"), cwd="~/linked").stderr
    assert "blocked 1 attempt" in said and box.path(".git/empty").exists()


def test_a_key_is_known_as_one_in_a_home_behind_a_link(box):
    key = box.write("~/.ssh/id_ed25519", "dummy")
    result = box.shell("cat ~/.ssh/id_ed25519", env={"HOME": box.symlink(box.root / "link", "home")})
    assert result.returncode and f"blocked 1 attempt\n  read {key}" in result.stderr
    assert "pinfold allow" not in result.stderr


def test_a_compiler_is_chosen_and_flagged_as_outside(box):
    flags = "-O2 -DLEVEL=2 -isystem /opt/conda/envs/a1b2/include -fdebug-prefix-map=/a=/b -Wl,-rpath,/opt/lib"
    token = "ghp_" + "a1B2c3" * 6
    variables = {"CC": "ccache gcc", "CFLAGS": flags, "CPPFLAGS": f"-O2 -DTOKEN={token}"}
    lines = box.run("printenv", *variables, env=variables).ok().splitlines()
    assert lines[:2] == ["ccache gcc", flags] and token not in lines[2]


def test_the_hint_lets_a_linked_worktree_add_another(box):
    outside(box, "git worktree add -q ~/linked")
    work = "git worktree add -q tree; git -C tree commit -q --allow-empty -m Tree"
    (line,) = set(re.findall(r"pinfold (allow .*)", box.run("sh", "-ec", work, cwd="~/linked").stderr))
    box.pinfold(*shlex.split(line), cwd="~/linked").ok()
    inside(box, work, cwd="~/linked")
    assert box.run("git", "config", "core.pager", "./x", cwd="~/linked/tree").returncode
    planted = box.path(".git/worktrees/tree/config.worktree")
    assert box.run("git", "config", "-f", planted, "core.pager", "./x", cwd="~/linked").returncode


def test_no_hint_opens_a_git_file(box):
    said = box.shell("git init -q --separate-git-dir data new").stderr
    assert "Do this outside" in said and "pinfold allow" not in said


@pytest.mark.machines("plain")
def test_a_refusal_spells_a_name_as_the_user_does(box):
    box.mkdir("Zoë\x1b")
    assert (
        "/Zoë\\x1b/.envrc' is protected"
        in box.run("bash", "-c", 'echo x >"$0/.envrc"; sleep 1', "Zoë\x1b").stderr
    )


def test_condas_probes_of_its_base_are_left_to_the_log(box):
    names = ("conda-meta/history", "pkgs/urls.txt", "envs/.conda_envs_dir_test", "lib/other")
    paths = [box.write(f"~/miniforge3/{name}") for name in names]
    variables = {"CONDA_EXE": box.write("~/miniforge3/bin/conda"), "CONDA_PREFIX": box.path("~/miniforge3")}
    said = box.shell('for each; do true >>"$each"; done', *paths, env=variables).stderr
    assert f"blocked 1 attempt\n  write {paths[-1]}" in said and len(box.denials(kind="write")) == 4
