"""Git's files: shut where they run code, open where a commit needs them."""

import os

import pytest


@pytest.mark.parametrize("folder", [".git", "a/.git", ".git/modules/a/b", ".git/worktrees/w/modules/a"])
def test_config_and_hooks_are_protected_at_any_depth(project, folder):
    loaded = project.load()
    expected = {
        "config": "git-config",
        "config.worktree": "git-config",
        "commondir": "git-commondir",
        "hooks": "allow",
        "hooks/pre-commit": "git-hook",
        "rebase-merge/git-rebase-todo": "git-todo",
        "hooks/pre-commit.sample": "any",
        "index": "allow",
    }
    assert {name: project.action(loaded, "write", f"{folder}/{name}") for name in expected} == expected


def test_vetting_opens_nothing_outside_the_workspace(project):
    loaded = project.load()
    for name in (".git", ".git/config", ".git/hooks/x.sample"):
        assert project.action(loaded, "write", f"~/other/{name}") == "deny"
    assert project.action(loaded, "write", "a/.git") == "git-link"


@pytest.mark.parametrize("refs", ["refs/heads", "logs/refs/heads", "refs/remotes/origin"])
def test_a_submodules_branch_may_be_named_like_gits_files(project, refs):
    loaded = project.load()
    for name, action in {"config": "any", "hooks/x": "any", "a/config": "any", "refs": "deny"}.items():
        assert project.action(loaded, "write", f".git/modules/sub/{refs}/{name}") == action


def test_a_policy_can_open_the_hooks(project):
    assert (
        project.action(project.load('filesystem.write = [".git/hooks"]'), "write", ".git/hooks/x") == "allow"
    )


def test_a_hooks_folder_is_protected_wherever_git_looks_for_it(project):
    project.link(".git/hooks", "linked")
    project.write(".git/config", '[includeIf "onbranch:x"]\npath = ../shared.cfg\n[include]\npath = config')
    project.write("shared.cfg", "[core]\nHooksPath = .husky/_")
    project.write("~/.gitconfig", "[core]\nhooksPath = ~/hooks\n[include]\npath = extra")
    loaded = project.load(mode="permissive")
    for path in ("linked/x", ".husky/_/x"):
        assert project.action(loaded, "write", path) == "git-hook", path
    for path in ("shared.cfg", "~/hooks/x", "~/extra"):
        assert project.action(loaded, "write", path) == "deny", path
    project.mkdir("~/hooks")
    assert project.action(project.load(mode="strict"), "read", "~/hooks/x") == "allow"


def test_a_script_that_gits_config_names_is_held_like_a_hook(project):
    for name in ("strip.py", "my tools/text", ".venv/bin/python", "src/a", "notes.py"):
        project.write(name, "")
    config = """
        [core] fsMonitor = tools/watch
        [filter "x"]
        clean = .venv/bin/python strip.py ./src
        smudge = sed s/a/b/ | sh ./absent
        [diff "x"]
        textconv = sh 'my tools/text'
        [alias]
        notes = !python notes.py
    """
    project.write(".git/config", config)
    loaded = project.load()
    expected = dict.fromkeys(["tools/watch", "strip.py", "absent", "my tools/text"], "git-hook")
    expected |= dict.fromkeys([".venv/bin/python", "src/a", "s/a/b", "notes.py"], "allow")
    assert {name: project.action(loaded, "write", name) for name in expected} == expected


@pytest.mark.parametrize(
    "command",
    [
        "$(git rev-parse --show-toplevel)/tools/strip %f",
        '"$(git rev-parse --show-toplevel)"/tools/strip',
        'python "$(git rev-parse --show-toplevel)/tools/strip"',
        "python `git rev-parse --show-toplevel`/tools/strip",
        "python ${PWD}/tools/strip",
        "sh -c 'cat | python tools/strip --quiet'",
        "python ~/{inner}/tools/strip",
        'python "$HOME/{inner}/tools/strip"',
    ],
)
def test_a_script_is_held_however_the_shell_comes_to_its_path(project, command):
    for name in ("tools/strip", "tools/other"):
        project.write(name, "")
    value = command.replace("{inner}", os.path.relpath(project.workspace, project.home)).replace('"', '\\"')
    project.write(".git/config", f'[filter "x"]\nclean = {value}\n')
    loaded = project.load()
    assert [project.action(loaded, "write", f"tools/{it}") for it in ("strip", "other")] == [
        "git-hook",
        "allow",
    ]


def test_a_config_that_cannot_be_read_for_hooks_stops_the_run(project):
    project.write(".git/config", '[core]\nhooksPath = "open')
    assert ".git/config: line 2" in project.refusal()


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_linked_worktree_gets_what_commits_need(project, git, is_bare):
    common = "~/bare.git" if is_bare else ".git"
    git("clone", "--bare", ".", project.path("~/bare.git"))
    git("worktree", "add", project.path("~/linked"), cwd=common)
    project.user('filesystem.deny_read = ["~"]')
    loaded = project.load(cwd="~/linked", mode="strict")
    expected = {
        **dict.fromkeys(
            ["objects/ab/c", "refs/heads/x", "packed-refs.lock", "worktrees/linked/index"], "allow"
        ),
        **dict.fromkeys(["index", "HEAD", "hooks/x", "../x", "worktrees/other/HEAD"], "deny"),
        **dict.fromkeys(["config", "worktrees/linked/modules/a/config"], "git-config"),
        "worktrees/linked/commondir": "git-commondir",
        "worktrees/linked/modules/a/hooks/x": "git-hook",
    }
    assert {name: project.action(loaded, "write", f"{common}/{name}") for name in expected} == expected
    assert project.action(loaded, "read", f"{common}/HEAD") == "allow"


@pytest.mark.parametrize("checkout, folder", [("~/linked", "worktrees/linked"), ("sub", "modules/sub")])
def test_a_workspace_that_is_part_of_such_a_checkout_reads_its_git_folder(project, git, checkout, folder):
    git("worktree", "add", project.path("~/linked"))
    git("submodule", "add", project.workspace, "sub")
    project.write(f"{checkout}/part/sandbox.toml", "")
    loaded = project.load(cwd=f"{checkout}/part")
    actions = [project.action(loaded, it, f".git/{folder}/index") for it in ("read", "write")]
    assert actions == ["allow", "deny"]


def test_a_submodule_gets_its_git_folder(project, git):
    git("clone", ".", project.path("~/library"))
    git("submodule", "add", project.path("~/library"), "sub")
    loaded = project.load(cwd="sub")
    expected = {"modules/sub/index": "allow", "modules/sub/hooks/x": "git-hook", "index": "deny"}
    assert {name: project.action(loaded, "write", f".git/{name}") for name in expected} == expected


@pytest.mark.parametrize("target", [".git", ".git/worktrees/linked", ".git/modules/sub", "~/planted/fake"])
def test_a_planted_git_file_grants_nothing(project, git, target):
    git("worktree", "add", project.path("~/linked"))
    git("submodule", "add", project.workspace, "sub")
    link = project.write("~/planted/.git", f"gitdir: {project.path(target)}\n")
    project.write("~/planted/fake/gitdir", f"{link}\n")
    project.write("~/planted/fake/commondir", f"{project.path('.git')}\n")
    loaded = project.load(cwd="~/planted")
    granted = {rule.pattern.decode() for rule in loaded.guard.files.rules if rule.kind == "write"}
    assert granted == {loaded.workspace, loaded.cache, loaded.home.folder}
