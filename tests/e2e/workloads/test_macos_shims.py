"""Command rules, git and ports on a Mac without the gate: real programs under the profile's verdicts."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.e2e.harness.box import PYTHON, wait_for

pytestmark = [pytest.mark.linux, pytest.mark.heavy, pytest.mark.machines("mac")]

GIT_CONFIG = "[user]\nname = A\nemail = a@example.com\n[init]\ndefaultBranch = main\n"


@pytest.fixture
def repository(box, need):
    need("git")
    box.write("~/.gitconfig", GIT_CONFIG)
    script = """git init -q; echo a >a; git add a; git commit -qm a; git branch theirs
        git clone -q --bare . far.git; git branch -qD theirs; echo far.git >>.git/info/exclude"""
    box.native("sh", "-ec", script).ok()


def test_shims_keep_argument_rules(box, need):
    tool = box.write("~/bin/tool", '#!/bin/sh\necho "tool $* $(cat) ${LC_CTYPE-unset}"', 0o755)
    box.environment |= {"PATH": f"{tool.parent}:{box.environment['PATH']}", "LANG": "C"}
    box.configure(commands={"deny": [{"match": "tool publish", "reason": "by CI"}, "touch no"]})
    script = f"""
        exec </dev/null; unset LC_CTYPE
        echo in >$TMPDIR/in; tool build 'a b' <$TMPDIR/in; tool -v publish; echo $?
        {tool} publish; echo $?
        touch yes; touch no; chmod 777 yes; echo $?
        bash -lc 'touch no'; {need("zsh")} -lc 'touch no'; {need("zsh")} -lc 'touch also'
    """
    box.write("~/.zprofile", "PATH=/usr/bin:$PATH")
    result = box.shell(script)
    assert result.ok().splitlines() == ["tool build a b in unset", "126", "126", "126"], result.stderr
    assert "tool -v publish is blocked by `tool publish`" in result.stderr and "by CI" in result.stderr
    assert sorted(it.name for it in box.workspace.iterdir()) == ["also", "yes"]
    assert {"tool publish", "touch no", "chmod 777"} <= {it["rule"] for it in box.denials(kind="exec")}
    assert [box.run(tool, it, input="").returncode for it in ("build", "publish")] == [0, 126]


def test_a_binary_that_go_has_built_starts_only_by_its_shim(box, need):
    gh = os.path.realpath(need("gh"))
    box.environment["PATH"] = f"{box.mkdir('~/bin')}:{box.environment['PATH']}"
    shutil.copy(gh, gh := box.path("~/bin/gh"))
    box.configure(commands={"deny": ["gh completion"]})
    result = box.shell(f"gh --version | head -c3; gh completion; echo $?; {gh} completion; echo $?")
    assert result.ok().split() == ["gh", "126", "126"], result.stderr
    assert [box.run(gh, it).returncode for it in ("--version", "completion")] == [0, 126]


def test_a_command_waits_for_its_answer(box):
    place = {"match": "*", "path": str(box.path("bin")), "written": True}
    box.configure(commands={"ask": ["touch", place]}, filesystem={"ask_write": ["db"]})
    box.write("bin/new", "#!/bin/sh\n", 0o755)
    process = box.start("sh", "-c", "touch yes; touch no; echo $?; bin/new; echo $?; echo >db")
    for answer in ("--once", "--deny"):
        question = json.loads(wait_for(lambda: box.quickly("approve", "--list", "--json").ok()))
        box.quickly("approve", question["id"], answer).ok()
    output, errors = process.communicate()
    assert output.split() == ["126", "126"] and "nobody is asked" in errors
    assert sorted(it.name for it in box.workspace.iterdir()) == ["bin", "yes"]


def test_allow_reaches_a_shim_and_a_digest_is_judged(box):
    digest = hashlib.sha256(Path(shutil.which("mkdir")).read_bytes()).hexdigest()
    box.policy(commands={"deny": ["touch -c", {"match": "mkdir", "sha256": digest}]})
    process = box.start("sh", "-c", "touch -c a; echo $?; read _; touch -c a; echo $?; mkdir b; echo $?")
    assert process.stdout.readline() == "126\n"
    box.pinfold("allow", "--exec", "touch -c a").ok()
    assert process.communicate("\n")[0].split() == ["0", "126"]


def test_everyday_git(box, repository):
    hook = 'echo "${GIT_COMMON_DIR-unset} $(git config core.hooksPath)$(git config a.b)" >hooked'
    box.write(".git/hooks/pre-push", f"#!/bin/sh\n{hook}\n", 0o755)
    box.write("shared", "[a]\nc = included\n")
    box.native("git", "config", "include.path", "../shared").ok()
    script = """
        set -e
        git remote add origin $PWD/far.git; git fetch -q
        git checkout -qb work; git -c a.b=given push -qu origin work
        git -c alias.p='pull -q --set-upstream' p origin theirs
        test "$(git config branch.work.merge)" = refs/heads/theirs
        git -c alias.up='-c a.b=given push -u' up -q origin work
        git branch -m renamed; git switch -q theirs; git config pull.rebase true; git init -q
        test "$(git config a.c)" = included
        git init -b trunk new; git -C new commit -qm first --allow-empty
        git clone far.git; git -C far push -qu origin main:other
        git worktree add -qb side trees/side origin/work; git worktree add -q trees/main main
        git worktree add -qd $TMPDIR/brief; test -f $TMPDIR/brief/a
        git -C trees/side commit -qm second --allow-empty; git -C trees/side push -qu origin side
    """
    result = box.shell(script)
    assert f"repository in {box.path('new/.git')}/" in result.ok()
    from_git, summary = result.stderr.splitlines()
    assert from_git == "Cloning into 'far'..." and "files added, .git changed" in summary
    assert box.read("hooked") == "unset given\n"
    branches = box.native(
        "git", "for-each-ref", "--format=%(HEAD)%(refname:short)>%(upstream:short)", "refs/heads"
    )
    assert branches.ok().split() == [
        "main>",
        "renamed>origin/work",
        "side>origin/side",
        "*theirs>origin/theirs",
    ]
    for folder, branch in (
        ("new", "trunk"),
        ("far", "main...origin/other"),
        ("trees/side", "side...origin/side"),
    ):
        assert box.native("git", "status", "-sbuno", cwd=folder).ok() == f"## {branch}\n"
    assert box.read("far/a") == box.read("trees/main/a") == "a\n"
    assert (
        "trees/" not in box.native("git", "worktree", "prune", "-nv").stderr.replace("worktrees/brief", "")
        and box.native("git", "fsck").returncode == 0
    )
    assert box.denials() == []


def test_a_rebase_ends_in_a_submodule_and_in_a_worktree(box, repository):
    script = "git -c protocol.file.allow=always submodule -q add ./far.git module; git worktree add -q tree"
    box.native("sh", "-ec", script).ok()
    work = """set -e; git switch -qc topic/$1; git commit -qm b --allow-empty; git config user.name B
        git rebase -qf HEAD~; test ! -e "$(git rev-parse --git-path rebase-merge)" """
    for name in ("module", "tree"):
        result = box.shell(work, name, cwd=name)
        assert (result.returncode, box.denials()) == (0, []) and "blocked" not in result.stderr, result.stderr


def test_only_harmless_changes_are_written(box, repository):
    box.native("git", "init", "-q", box.outside).ok()
    box.symlink("link", box.outside)
    box.mkdir("free")
    before = [box.read(it / ".git/config") for it in (box.workspace, box.outside)]
    source = """
        import os, subprocess, sys
        sys.path.insert(0, os.path.dirname(os.environ["PINFOLD_DENIALS"]))
        from client import request
        here, old = os.getcwd(), sys.argv[2].encode()
        change = old + b"\\0" + old + b"[user]\\nname = B\\n"
        print(*(subprocess.call(it.split()) for it in (
            "git config core.fsmonitor x", "git clone -q -c core.pager=x far.git copy",
            "git config gc.auto 1")))
        print(*(request("GitChange", list(it), change if it[0] == "config" else b"") for it in (
            ("config", f"{here}/.git", ""),  # It has changed since.
            ("config", f"{sys.argv[1]}/.git", ""),
            ("config", f"{here}/link/.git", ""),
            ("config", f"{here}/../outside/.git", ""),
            ("init", f"{here}/link/sub/.git", ""),
            ("init", f"{sys.argv[1]}/sub/.git", ""),
            ("init", f"{here}/.git", ""),
            ("worktree", f"{here}/.git/worktrees/a/worktrees/b", f"{here}/free"),
            ("worktree", f"{here}/.git/worktrees/a", f"{sys.argv[1]}/sub"),
            ("worktree", f"{here}/.git/worktrees/a", f"{here}/link/sub"),
            ("init", f"{os.environ['TMPDIR']}/.git", ""),
            ("init", f"{here}/free/.git", ""),
        )))
    """
    box.mkdir(box.outside / "sub")
    result = box.python(source, box.outside, before[1])
    assert result.ok().splitlines() == ["1 1 0", "1 " * 11 + "0"]
    assert "git setting core.fsmonitor is not among" in result.stderr
    assert box.read(".git/config") == before[0] + "[gc]\n\tauto = 1\n"
    assert box.read(box.outside / ".git/config") == before[1] and not list((box.outside / "sub").iterdir())
    assert not box.path("copy/.git").exists() and not box.path(".git/config.lock").exists()


def test_a_change_to_where_a_push_goes_is_held(box, repository):
    box.native("git", "remote", "add", "origin", box.path("far.git")).ok()
    script = """git remote set-url origin /elsewhere; echo $?; git remote add mine /elsewhere; echo $?
        git init -q new; git -C new remote add origin /a; git -C new remote set-url origin /b; echo $?"""
    result = box.shell(script)
    assert result.ok().split() == ["1", "0", "0"] and "held, and not applied: .git/config\n" in result.stderr
    assert box.native("git", "remote", "get-url", "origin").ok() == f"{box.path('far.git')}\n"


def test_a_server_on_a_random_port_takes_local_ports(box):
    source = (
        "import socket as s; it = s.create_server(('127.0.0.1', 0)); s.create_connection(it.getsockname())"
    )
    assert "Operation not permitted" in box.run(PYTHON, "-c", source).stderr
    box.configure(macos={"allow": ["local-ports"]})
    box.run(PYTHON, "-c", source).ok()


@pytest.mark.machines("plain")
def test_linux_has_no_shims_and_serves_none(box, repository):
    if box.machine == "mac":
        pytest.skip("it is about Linux")
    source = """
        import os, shutil, sys
        sys.path.insert(0, folder := os.path.dirname(os.environ["PINFOLD_DENIALS"]))
        from client import request
        change = request("GitChange", ["init", f"{os.getcwd()}/new/.git", ""], b"")
        print(change, request("Exec", ["/bin/true", "", False], b"true"), folder in shutil.which("git"))
    """
    box.mkdir("new")
    assert box.python(source).ok() == "1 1 False\n" and not box.path("new/.git").exists()


def test_git_is_stopped_if_the_monitor_fails(box, repository, need):
    """This Git LFS writes no hooks, without which a push would leave its files behind."""
    lfs = box.write("~/bin/git-lfs", "#!/bin/sh\nexit 1\n", 0o755)
    box.environment["PATH"] = f"{lfs.parent}:{box.environment['PATH']}"
    script = """echo b >b; "$0" add b; echo '*.bin filter=lfs' >.gitattributes; "$0" add -A; "$0" ls-files"""
    result = box.run("sh", "-c", script, need("git"))
    assert result.ok() == "a\nb\n" and "git is stopped, as its held files and hooks" in result.stderr
