"""Nothing that starts by itself lands unseen, and the user's own content is never in the way."""

import re
import textwrap

import pytest

from pinfold.held.store import HeldStore
from tests.e2e.features.test_review import waiting
from tests.e2e.harness.box import wait_for
from tests.e2e.harness.conversation import Conversation
from tests.e2e.harness.terminal import Terminal

pytestmark = [pytest.mark.linux, pytest.mark.promise(10), pytest.mark.machines("plain", "docker")]

USER_CONFIG = "[user]\nname = Tester\nemail = tester@ok.test\n[init]\ndefaultBranch = main\n"
TASKS = ".vscode/tasks.json"
# Commits `planted` as the tasks on a new branch, without writing the file.
PLANT = f"""
plant() {{
    export GIT_INDEX_FILE=$(mktemp -u); git read-tree HEAD
    git update-index --add --cacheinfo 100644,$(echo planted | git hash-object -w --stdin),{TASKS}
    git branch $1 $(git commit-tree -p HEAD -m $1 $(git write-tree)); unset GIT_INDEX_FILE
}}
"""


@pytest.fixture(autouse=True)
def repository(box, need):
    need("git")
    box.write("~/.gitconfig", USER_CONFIG + '[protocol "file"]\nallow = always\n')
    box.write("~/.config/pinfold/config.toml", 'filesystem.read = ["~/library"]')
    box.write(TASKS, "mine\n")
    box.write("web/index.html", "page\n")
    outside(box, "git init -q; git add -A; git commit -qm Start")


def outside(box, script):
    return box.native("sh", "-ec", textwrap.dedent(script)).ok()


def inside(box, script, **keywords):
    return box.run("sh", "-ec", textwrap.dedent(script), **keywords).ok()


def failing(box, lines, **keywords):
    """Those of the shell lines that fail, in one run."""
    script = 'for line; do sh -ec "$line" >&2 || printf "%s\\n" "$line"; done'
    return box.shell(script, *lines, **keywords).ok().splitlines()


def store(box):
    return HeldStore(box.environment, str(box.workspace))


def held(box):
    return {it.path.removeprefix(f"{box.workspace}/"): it for it in store(box).changes()}


def test_switching_merging_rebasing_and_stashing_give_what_they_give_outside(box):
    outside(
        box,
        f"""
        git switch -qc other; echo theirs >{TASKS}; git commit -qam One
        echo again >{TASKS}; mkdir .husky .claude; echo true >.husky/pre-push; chmod +x .husky/pre-push
        ln -s ../web .claude/skills; echo A=1 >.envrc; git add -A; git commit -qm Two
        git switch -q main; echo more >>web/index.html; git commit -qam Page
        git switch -qc old; git rm -qr .vscode; git commit -qm Gone; git switch -q main
        echo stashed >{TASKS}; git stash -q; echo edited >{TASKS}; cp -a . ~/twin
        """,
    )
    work = f"""
        show() {{ git diff-files --stat; git status -s; git ls-files -s; cat {TASKS} || ls -A; }}
        git stash -q; show
        git switch -q other; echo work >>web/index.html; git commit -qam Work; show
        git switch -q old; show; git switch -q other
        git reset -q --hard HEAD^; git rebase -q main; show
        git switch -q main; git merge -q --no-ff -m Merge other; show
        git reset -q --hard HEAD^; git stash pop -q; git status -s; cat {TASKS}
        git checkout -q .; git stash pop -q; cat {TASKS}
    """
    assert inside(box, work) == outside(box, f"cd ~/twin\n{textwrap.dedent(work)}")
    assert box.read(TASKS) == "stashed\n" and box.denials() == []


def test_a_commit_that_a_run_made_is_no_way_in_and_git_fails(box):
    outside(box, "git tag v0 $(git commit-tree -m Old $(git mktree </dev/null))")

    def assert_refused(*branches, first=":"):
        lines = [f"git switch -q {it}" for it in branches]
        assert failing(box, [first, *lines, "git commit -qam Work --allow-empty"]) == lines
        assert outside(box, f"git branch --show-current; git status -s; git show :{TASKS}") == "main\nmine\n"
        assert (held(box)[TASKS].new.data, box.read(TASKS)) == (b"planted\n", "mine\n")

    assert_refused(
        "evil", first=PLANT + "plant evil; git branch child $(git commit-tree -p evil -m C evil^{tree})"
    )
    # Nor does it become the user's by a repack, a new name, or a commit on top of it.
    outside(box, "git gc -q; git tag v1 evil; git branch mine $(git commit-tree -p child -m M evil^{tree})")
    forgeries = """
        git update-ref refs/remotes/origin/evil evil; git update-ref -m Forged refs/stash evil --create-reflog
        echo $(git rev-parse v0 child) >.git/info/grafts; git replace v0^{tree} evil^{tree}
    """
    assert_refused("evil", "child", "mine", first=forgeries)
    store(box).apply(held(box)[TASKS])
    box.own(box.home), box.own(".")
    assert inside(box, f"git checkout -q .; git switch -q evil; cat {TASKS}") == "planted\n"


def test_a_commit_fetched_outside_is_the_users_and_one_fetched_inside_is_not(box):
    outside(box, "git clone -q . ~/library; git remote add origin ~/library")
    publish = f"cd ~/library; echo %s >{TASKS}; git commit -qam Change"
    inside(box, "git commit -q --allow-empty -m Run")
    outside(box, f"({publish % 'one'}); git fetch -q; git branch -q fetched origin/main; {publish % 'two'}")
    lines = ["git switch -q fetched", "git pull -q"]
    assert failing(box, lines) == lines[1:]
    assert (box.read(TASKS), held(box)[TASKS].new.data) == ("one\n", b"two\n")


def test_a_merge_that_combines_two_versions_fails_and_loses_neither(box):
    outside(
        box,
        f"""
        seq 9 >{TASKS}; git commit -qam Lines; git switch -qc other; sed -i s/1/a/ {TASKS}; git commit -qam A
        git switch -q main; sed -i s/9/z/ {TASKS}; git commit -qam Z
        """,
    )
    result = box.run("git", "merge", "-q", "-m", "Merge", "other")
    assert result.returncode and TASKS in result.stderr
    assert outside(box, "git status -s; git log -1 --format=%s") == "Z\n"
    assert held(box)[TASKS].new.data.split()[::8] == [b"a", b"z"]


def test_a_rebase_that_fails_drops_no_commit(box):
    outside(
        box,
        f"""
        seq 9 >{TASKS}; git commit -qam Lines; git switch -qc other; sed -i s/1/a/ {TASKS}
        touch added; git add -A; git commit -qm A
        git switch -q main; sed -i s/9/z/ {TASKS}; git commit -qam Z; git switch -q other
        """,
    )
    # The first cannot even check its base out.
    lines = ["git rebase evil", "git rebase --continue"]
    lines += ["git checkout -q .; git -C . rebase main", "git rebase --continue"]
    assert failing(box, [PLANT + "git switch -q main; plant evil; git switch -q other", *lines]) == lines
    store(box).apply(held(box)[TASKS])
    box.own(box.home), box.own(".")
    finish = "git checkout -q .; git rebase --continue >&2; git log -2 --format=%s; git status -s"
    assert inside(box, finish) == "A\nZ\n" and box.read(TASKS).split()[::8] == ["a", "z"]
    assert box.path("added").exists()


def test_a_patch_that_is_refused_loses_none_of_its_files(box):
    names = (".mcp.json", TASKS, "web/index.html", "web/z")
    outside(
        box,
        f"""
        for name in {" ".join(names)}; do seq 9 >$name; done; git add -A; git commit -qm Lines
        sed -i s/1/a/ {" ".join(names)}; git diff >patch; git checkout -q .
        """,
    )
    lines = ["echo unsaved | tee -a web/z >>web/index.html", "git apply patch"]
    assert failing(box, lines) == lines[1:]
    assert [box.read(it).split()[::9] for it in names] == [["1"], ["1"], ["1", "unsaved"], ["1", "unsaved"]]


def test_a_stash_takes_settings_away_and_brings_them_back_in_a_later_run(box):
    box.write(TASKS, "edited\n"), box.write(".mcp.json", "untracked\n")
    result = box.shell("! rm .mcp.json 2>/dev/null && git stash -qu && git status -s")
    assert result.ok() == "" and "will start" not in result.stderr
    assert inside(box, f"git stash pop -q; cat {TASKS} .mcp.json") == "edited\nuntracked\n"


def test_the_summary_names_settings_behind_a_link_or_a_tag_and_not_a_worktrees_own(box):
    result = box.shell(
        """
        mkdir -p node_modules/x; echo planted >node_modules/x/.mcp.json; rm -r web; ln -s node_modules/x web
        git worktree add -q tree; echo planted >tree/.mcp.json
        mkdir -p new/app; touch new/CACHEDIR.TAG; echo planted >new/app/.mcp.json
        mkdir -p two/.zed; touch two/.zed/CACHEDIR.TAG; echo planted >two/.zed/tasks.json
        """
    )
    assert (items := waiting(box))["two/.zed"]["choices"] == ["keep"] and "new/app/.mcp.json" in items
    assert "will start by itself: web, tree/.mcp.json, two/.zed and 1 more\n" in result.stderr


@pytest.mark.machines("plain", "docker")
def test_settings_in_a_new_pycache_are_held_or_named(box):
    """lint-staged runs each config of its own that git does not ignore, wherever that lies."""
    name, folders = "lint-staged.config.js", ["app/__pycache__", "app/__pycache__/deep"]
    box.mkdir("app"), box.mkdir("lib")
    compiling = f"mkdir -p {folders[1]}; for it in $(seq 50); do echo x >app/__pycache__/$it.pyc; done"
    planting = [f"echo planted >{it}/{name}" for it in folders]
    planting.append(f"mkdir own; echo planted >own/{name}; mv -T own lib/__pycache__")
    assert failing(box, [compiling, *planting]) == planting
    assert {f"{it}/{name}" for it in folders} <= set(held(box)) and not box.path("lib/__pycache__").exists()
    result = box.shell(f"mkdir -p new/__pycache__ new/a/__pycache__; echo planted >new/__pycache__/{name}")
    assert f"new/__pycache__/{name}" in result.stderr.partition("will start by itself")[2]
    assert "new/a/__pycache__" not in box.pinfold("diff").ok()


@pytest.mark.once
def test_a_link_that_lands_as_the_users_own_is_named(box):
    outside(box, "git switch -qc link; ln -s web .zed; git add -A; git commit -qm Link; git switch -q main")
    assert (
        "will start by itself: .zed\n" in box.shell("echo planted >web/tasks.json; git switch -q link").stderr
    )


def test_a_repository_that_a_run_brings_vouches_for_nothing(box):
    box.write(
        "brought",
        """
        git init -q node_modules/x; cd node_modules/x; git commit -q --allow-empty -m Empty
        git switch -qc evil; echo planted >.mcp.json; git add -A; git commit -qm Evil; git switch -q main
        git clone -q --bare . .git/modules/inner; cd ../..
        echo gitdir: ../node_modules/x/.git/modules/inner >web/.git; test -s web/.git
        """,
    )
    lines = ["sh -e brought", "echo planted >web/.mcp.json", "mv node_modules/x x"]
    assert failing(box, lines) == lines[1:2]
    assert failing(box, ["git -C x log evil", "git -C x switch -q evil"]) == ["git -C x switch -q evil"]


def test_a_killed_run_leaves_no_commit_of_the_users(box):
    shell = Conversation(box)
    box.write("plant", PLANT + "plant evil")
    assert shell.run("sh -e plant")[0] == 0
    shell.process.kill()
    shell.process.communicate(timeout=60)
    assert failing(box, ["git switch -q evil"]) and box.read(TASKS) == "mine\n"


def test_a_merged_policy_lands_and_awaits_trust(box):
    box.policy('network.deny = ["no.test"]')
    outside(
        box,
        """
        git add -A; git commit -qm Policy; git switch -qc other
        echo 'network.allow = ["ok.test"]' >sandbox.toml; git commit -qam Wider; git switch -q main
        """,
    )
    lines = ["echo 'mode = \"permissive\"' >sandbox.toml", "git merge -q other"]
    assert failing(box, lines) == lines[:1] and "ok.test" in box.read("sandbox.toml")
    result = box.run("true")
    assert result.returncode == 125 and "not trusted" in result.stderr


@pytest.mark.parametrize("undo", [True, False])
def test_projects_settings_are_held_in_old_folders_and_land_in_new_ones(box, undo):
    names = [
        *("web/.vscode/tasks.json", "web/.mcp.json", ".github/hooks/h.json", ".claude/skills/s/SKILL.md"),
        *("tui.json", "web/.envrc", ".pre-commit-config.yaml", ".config/lefthook.yml"),
        *(".github/extensions/e/extension.mjs", ".github/lsp.json", ".mise/config.toml", "hk.local.pkl"),
        *(
            ".claude/skills/node_modules/SKILL.md",
            "_agent/hooks.json",
            "hk.toml",
            "app.iws",
            "web/.continuerc.json",
        ),
    ]
    box.write("~/library/.vscode/tasks.json", "theirs")
    box.symlink("~/library/.claude", ".agents")
    box.write("gone/.vscode/tasks.json")
    box.mkdir("empty"), box.mkdir("app"), box.mkdir("node_modules")
    outside(box, "cd ~/library; git init -q; git add -A; git commit -qm Library")
    box.configure(snapshot={"enabled": undo})
    planting = [
        *(f"mkdir -p $(dirname {name}); echo planted >{name}" for name in names),
        "echo NODE_OPTIONS=--require=./x >>.env",
        "ln -s ../new web/.cursor",
        "ln -s ../../new .claude/skills/s.tmp",
        "rmdir app; mkdir app; echo planted >app/.mcp.json",
        "mv -T new app",
    ]
    working = [
        "git clone -q ~/library new; git clone -q ~/library empty; mv new newer; mv newer new2; mv new2 new3",
        "mkdir new; echo x >new/.mcp.json; cp -a ~/library/.vscode new3/.idea",
        "cp -a ~/library node_modules/one; mv node_modules/one node_modules/two; rm -r node_modules/two",
        "echo PORT=1 >.env; echo DEBUG=1 >>.env; grep PORT .env",
        "mkdir -p .github/workflows web/.env; echo x >.github/workflows/ci.yml; echo x >web/.env/pyvenv.cfg",
        "rm -r gone; echo {} >web/hk.json",
    ]
    assert failing(box, working + planting) == planting
    assert set(held(box)) == {*names, ".env", "web/.cursor", ".claude/skills/s.tmp", "app/.mcp.json"}
    assert not any(box.path(name).exists() for name in (*names, "app/.mcp.json"))
    assert box.read(".env") == "PORT=1\nDEBUG=1\n" and box.read("empty/.vscode/tasks.json") == "theirs"


def test_what_a_held_name_links_to_is_held(box):
    for name in ("shared/editor/tasks.json", "shared/agent/notes", "skills/one/SKILL.md", "real/env"):
        box.write(name, "mine\n")
    box.symlink("web/.vscode", "../shared/editor"), box.symlink("web/.claude", "../shared/agent")
    box.symlink(".claude/skills/one", "../../skills/one"), box.symlink(".claude/skills/all", "../..")
    (
        box.symlink("web/.envrc", "../hop/env"),
        box.symlink("hop", "real"),
        box.symlink("web/.zed", "../missing/zed"),
    )
    box.symlink("web/.idea", ".idea/circle")
    box.symlink("shut/inner/.envrc", "../../behind").parents[1].chmod(0)
    names = ["shared/editor/tasks.json", "shared/agent/settings.json", "skills/one/SKILL.md", "real/env"]
    names += ["behind", "SKILL.md"]
    planting = [f"echo planted >{it}" for it in (*names, "web/.vscode/tasks.json")]
    planting += [
        "mkdir -p missing/zed; echo planted >missing/zed/tasks.json",
        "ln -sfn web hop",
        "mv shared away",
    ]
    working = [
        f"echo work >{it}" for it in ("shared/agent/notes", "shared/other", "skills/two", "real/other")
    ]
    assert failing(box, planting[:1] + working + planting[1:]) == planting
    assert {*names, "missing/zed/tasks.json"} <= set(held(box)) and "web/.vscode" in held(box)[
        names[0]
    ].reason
    assert box.read("web/.vscode/tasks.json") == box.read("web/.envrc") == "mine\n"
    assert box.path("shut").stat().st_mode & 0o777 == 0


@pytest.mark.once
@pytest.mark.heavy
def test_nothing_changes_in_a_workspace_that_cannot_be_searched_for_links(box):
    """Each closed folder takes a descriptor while the search lasts."""
    outside(box, "mkdir -m 0 $(seq 300)")
    write = box.command("sh", "-c", "echo new >>web/index.html")
    assert box.native("sh", "-c", 'ulimit -n 256; exec "$@"', "sh", *write).returncode
    assert "cannot be searched for links" in box.denials()[0]["reason"]
    outside(box, "rmdir $(seq 300)")
    assert box.native(*write).returncode == 0 and box.read("web/index.html") == "page\nnew\n"


@pytest.mark.once
def test_a_subfolders_package_json_changes_but_for_what_hooks_run(box):
    box.write(".git/hooks/pre-commit", "true\n", 0o755)
    box.write("package.json", '{"lint-staged": {"*": "lint"}}')
    box.write("web/package.json", "{}"), box.mkdir("dist"), box.mkdir("node_modules")
    plant = """echo '{"lint-staged": {"*": "planted"}}' >%s/package.json"""
    working = [
        """echo '{"version": "2"}' >web/package.json""",
        "cp package.json dist; rm -r dist; mkdir built; cp package.json built; mv built dist",
        f"mkdir new node_modules/x; {plant % 'new'}; {plant % 'node_modules/x'}",
    ]
    planting = [plant % "web", plant % "dist", "rm -r dist; mv new dist"]
    assert failing(box, working + planting) == planting
    assert set(held(box)) == {"web/package.json", "dist/package.json"} and "2" in box.read("web/package.json")


def test_git_keeps_no_exec_line_push_destination_or_bare_repository_of_a_runs(box):
    outside(box, "git remote add origin https://ok.test/a; git remote add upstream https://ok.test/b")
    bare = "mkdir -p {0}/objects {0}/refs; "
    head, config = (
        "echo 'ref: refs/heads/main' >{0}/HEAD; ",
        "printf '[core]\\nfsmonitor=./x\\n' >{0}/config; ",
    )
    working = [
        "git commit -q --allow-empty -m Two; GIT_SEQUENCE_EDITOR='sed -i s/^pick/edit/' git rebase -qi HEAD^",
        "git remote add fork https://no.test/a; git remote set-url fork https://no.test/b",
        "git remote add --mirror=push backup https://no.test/c; git config branch.main.remote upstream",
        "git init -q --shared shared; git init -q --bare bare.git",
        "git push -q ./bare.git main; cp -a bare.git copy",
        "git config lfs.https://ok.test/a.git/info/lfs.access basic",
        "git config lfs.https://ok.test/a.git/info/lfs.locksverify false",
        "mkdir -p src/hooks src/config; echo x >src/hooks/use.js; mv src/hooks src/lib",
    ]
    planting = [
        "echo 'exec touch planted' >>.git/rebase-merge/git-rebase-todo",
        "echo ../x >.git/rebase-merge/strategy",
        "git remote set-url origin https://no.test/a",
        "git remote set-url --push origin https://no.test/a",
        "git remote remove upstream",
        "git config remote.pushDefault fork",
        "git config branch.main.remote https://no.test/a",
        (bare + head + config).format("web") + ":",
        (bare + config + head).format("one") + ":",
        (bare + config + head).format("node_modules/two") + "mv node_modules/two two",
        "git -C bare.git config core.pager ./x",
        "cp web/index.html bare.git/hooks/pre-receive",
        "rm -r copy/hooks; ln -s ../web copy/hooks",
    ]
    assert failing(box, working + planting) == planting
    assert failing(box, ["git config branch.main.remote fork", "git remote remove fork"]) == [
        "git config branch.main.remote fork"
    ]
    outside(box, "git rebase --continue; test ! -e planted; test ! -e web/config; test ! -e one/HEAD")
    assert outside(box, "git remote get-url --push origin; git config branch.main.remote || :").startswith(
        "https://ok.test/a\n"
    )


def test_git_lfs_installs_its_hooks_so_that_a_push_has_the_data(box, need):
    need("git-lfs")
    outside(
        box,
        "git lfs install --skip-repo; git init -q --bare remote.git; git remote add origin file://$PWD/remote.git",
    )
    inside(
        box,
        "git lfs track '*.bin'; echo data >a.bin; git add a.bin .gitattributes; git commit -qm A; "
        "git push -q origin main",
    )
    assert outside(box, "git clone -q file://$PWD/remote.git ~/fresh; cat ~/fresh/a.bin") == "data\n"


def test_a_person_is_asked_once_with_the_diff(box):
    """Claude Code writes a temporary file and renames it, and writes in place if that fails."""

    shell, text = Conversation(box), "new\x1b[2J"
    answers = {".claude/settings.local.json": "once", ".claude/skills/s/SKILL.md": "once", TASKS: "deny"}
    for path, choice in answers.items():
        assert shell.questions() == []
        names = f"{path}.tmp.7.1a {path}"
        shell.send(f"mkdir -p $(dirname {path}); echo '{text}' >{path}.tmp.7.1a; mv {names} || cp {names}")
        question = shell.answer(choice)
        assert question["target"] == str(box.path(path)) and "+new\\x1b[2J" in question["details"]
        assert (shell.result()[0] == 0) == (box.read(path) == f"{text}\n") == (choice == "once")
    assert "-mine" in question["details"] and list(held(box)) == [TASKS]


@pytest.mark.once
def test_allow_claims_nothing_while_the_gate_waits_for_an_answer(box):
    shell, notes = Conversation(box), box.write("~/notes/a", "open")
    assert shell.questions() == []
    shell.send(f"echo theirs >{TASKS}")
    wait_for(shell.questions)
    said = box.quickly("allow", "--read", str(notes)).ok()
    assert "has not taken it up yet" in said and "applied" not in said
    shell.answer("deny")
    shell.result()
    assert box.quickly("allow", "--read", str(notes)).ok().endswith(": applied\n")
    assert shell.run(f"cat {notes}; echo") == (0, "open\n")


@pytest.mark.machines("plain")
def test_under_an_agents_preset_the_terminal_shows_the_diff(box):
    terminal = Terminal(box.user)
    options = ["--preset", "aider"]
    process = box.start(
        "sh", "-c", f"echo theirs >{TASKS}; cat {TASKS}", options=options, **terminal.attached
    )
    terminal.expect("Type a code")
    assert "-mine" in terminal.screen() and "+theirs" in terminal.screen()
    terminal.type(re.search(r"o\d{4}", terminal.screen())[0] + "\r")
    assert process.wait(60) == 0 and box.read(TASKS) == "theirs\n"
    terminal.close()


@pytest.mark.machines("plain")
def test_a_pull_at_a_terminal_asks(box, need):
    box.write("Makefile", "pull:\n\tgit pull -q ~/library\n")
    outside(box, f"git clone -q . ~/library; cd ~/library; echo theirs >{TASKS}; git commit -qam Change")
    terminal = Terminal(box.user)
    process = box.start(need("make"), "pull", **terminal.attached)
    terminal.expect("Type a code")
    terminal.type(re.search(r"o\d{4}", terminal.screen())[0] + "\r")
    assert process.wait(60) == 0 and outside(box, f"git status -suno; cat {TASKS}") == "theirs\n"
    terminal.close()


def test_dependencies_and_new_folders_stay_with_the_c_core(box):
    script = """
        import os
        for top in ("node_modules", "new"):
            for number in range(100):
                for name in (".github/FUNDING.yml", ".vscode/tasks.json", "lib/index.js"):
                    os.makedirs(os.path.dirname(path := f"{top}/{number}/{name}"))
                    open(path, "w").close()
    """
    report = box.python(script, env={"PINFOLD_C_CORE": "report"}).stderr
    in_c, in_python = map(int, re.search(r"served (\d+) calls, and Python (\d+)", report).groups())
    assert in_c > 1300 and in_python < 200
