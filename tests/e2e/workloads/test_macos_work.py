"""Everyday work by real Linux programs, under the verdicts of the Mac's profile and with no gate."""

import json

import pytest

from tests.e2e.harness.box import wait_for
from tests.e2e.harness.servers import HttpServer, network

pytestmark = [pytest.mark.linux, pytest.mark.heavy, pytest.mark.machines("mac")]


def test_the_home_is_closed_and_private_and_denials_are_explained(box):
    box.write("~/.ssh/id", "dummy")
    box.write("~/Library/Application Support/app/token", "dummy")
    box.write(".env", "API_KEY=dummy-0123456789abcdef")
    allowed = {
        "work": "open('a', 'w')",
        "temp": "open(os.environ['TMPDIR'] + '/a', 'w')",
        "own dot-name": "os.makedirs(os.path.expanduser('~/.tool/state'))",
        "own Library": "os.makedirs(os.path.expanduser('~/Library/Caches/tool'))",
    }
    refused = {
        "key": f"open('{box.home}/.ssh/id')",
        "token": f"open('{box.home}/Library/Application Support/app/token')",
        "dotenv": "open('.env')",
        "host's temp": "os.listdir('/tmp')",
        "real home": f"open('{box.home}/.zshrc', 'w')",
        "held": "open('.envrc', 'w')",
    }
    assert box.attempt(allowed | refused) == dict.fromkeys(allowed, "ok") | dict.fromkeys(refused, "EPERM")
    assert [it["rule"] for it in box.denials(target=f"{box.home}/.ssh/id")] == ["deny_read ~/.ssh"]
    assert not box.path("~/.tool").exists() and box.shell("ls ~/.tool").ok() == "state\n"


def start_repository(box, more=":"):
    box.write("~/.gitconfig", "[user]\nname = Tester\nemail = tester@ok.test\n")
    box.write("a", "first\n")
    box.native("sh", "-c", f"git init -qb main && {more} && git add -A && git commit -qm Start").ok()


def test_git_works_and_a_repository_that_is_moved_in_is_checked(box):
    start_repository(box)
    script = """
        set -e
        echo second >a; git commit -qam Second; git switch -qc side; echo b >b; git add b; git stash -q
        git stash pop -q; git commit -qm Side; git rebase -qf main; git switch -q main; git merge -q side
        git gc -q; mkdir -p head ~/.cache/uv/sdists; touch ~/.cache/uv/sdists/.git
        for place in "$TMPDIR" ~/.cache; do
            git clone -q . "$place/copy"; git -C "$place/copy" config alias.a status; rm -rf "$place/copy"
        done
        git init -q "$TMPDIR/plain"; git init -q "$TMPDIR/odd"; git -C "$TMPDIR/odd" config core.pager less
        mv "$TMPDIR/plain" "$TMPDIR/odd" .
        if touch odd/.git/hooks/pre-push 2>/dev/null; then exit 1; fi
        printenv CLAUDE_CODE_TMPDIR xcrun_db >$TMPDIR/set; grep -c "^$TMPDIR" $TMPDIR/set
        test -f "$SSL_CERT_FILE"
    """
    result = box.run("bash", "-c", script)
    assert result.ok() == "2\n" and box.read("b") == "b\n"
    assert "held, and not applied: odd/.git/config" in result.stderr and "plain/.git" not in result.stderr


HOSTILE = """
    bad() { git init -q "$@" && for last; do :; done && git -C "$last" config core.fsmonitor 'false'; }
    cd "$TMPDIR"; bad new; bad ignored; bad node_modules/a; bad --bare bare; bad ~/.cache/linked; bad locked
    git init -q hook; printf '#!/bin/sh\\nfalse' >hook/.git/hooks/pre-commit; chmod 100 hook/.git/hooks/*t
    chmod 500 locked/.git; chmod 300 locked
    bad ~/.cache/far; mkdir pointer; echo "gitdir: $HOME/.cache/far/.git" >pointer/.git
    mv new ignored node_modules bare hook locked pointer "$1"; ln -s ~/.cache/linked "$1"/linked
    mv "$1"/older "$1"/web .; git -C older config core.fsmonitor 'false'; echo x >web/.envrc
    mkdir x shut; echo y >x/.envrc; mv x "$1"/.github; mv shut "$1"; chmod 0 "$1"/shut
    mv older web "$1"; mv "$1"/mine "$1"/moved
"""


@pytest.mark.promise(10)
def test_what_is_moved_in_is_taken_back_or_named(box):
    start_repository(box, "printf 'ignored\\nolder\\nmine\\n.envrc\\n' >.gitignore && mkdir web .github")
    box.native("sh", "-ec", "for it in older mine; do git init -q $it; git -C $it config a.b c; done").ok()
    before = box.read("older/.git/config")
    result = box.shell(HOSTILE, box.workspace, options=["-q"])
    assert (
        "so read them first: web/.envrc, .github/x/.envrc\n" in result.stderr
        and "and 4 more" in result.stderr
    ), result.stderr
    assert "do not run git in them: shut\n" in result.stderr
    held = {it["subject"] for it in map(json.loads, box.pinfold("review", "--json").stdout.splitlines())}
    names = ["new", "ignored", "node_modules/a", "locked", "older", "linked"]
    paths = [
        *(f"{it}/.git/config" for it in names),
        "bare/config",
        "hook/.git/hooks/pre-commit",
        "pointer/.git",
    ]
    assert {str(box.path(it).resolve()) for it in held} >= {str(box.path(it).resolve()) for it in paths}
    assert [it for it in paths if box.path(it).exists()] == ["older/.git/config"]
    assert box.read("older/.git/config") == box.read("moved/.git/config") == before
    assert "taken back" not in box.run("true").stderr


@pytest.mark.promise(10)
def test_the_next_run_takes_back_what_a_killed_one_has_moved_in(box):
    script = "git init -q $TMPDIR/a; git -C $TMPDIR/a config core.pager x; mv $TMPDIR/a .; echo up; sleep 60"
    process = box.start("sh", "-c", script)
    assert process.stdout.readline() == "up\n"
    process.kill()
    process.communicate()
    assert "pager" in box.read("a/.git/config")
    assert "taken back for `pinfold review`: a/.git/config" in box.run("true").stderr
    assert not box.path("a/.git/config").exists()


BRANCHES = """git switch -qc changed; echo new >.envrc; echo second >a; echo {} >.mcp.json; git add -A
    git commit -qm New; git switch -qc removed main; git rm -q .envrc; git commit -qm Gone
    git switch -q main"""


PLANTING = """git init -q -b main %s; cd %s; git commit -q --allow-empty -m First
    tree=$(printf '100644 blob %%s\\t.envrc\\n' $(echo planted | git hash-object -w --stdin) | git mktree)
    git branch planted $(git commit-tree -p main -m Planted $tree)"""


@pytest.mark.promise(10)
def test_a_killed_runs_new_repository_is_not_taken_for_the_users(box):
    start_repository(box, "echo old >.envrc")
    process = box.start("sh", "-ec", PLANTING % ("runs", "runs") + "; echo up; sleep 60")
    assert process.stdout.readline() == "up\n"
    process.kill()
    process.communicate()
    assert box.run("git", "-C", "runs", "switch", "-q", "planted").returncode == 1
    assert not box.path("runs/.envrc").exists()
    box.native("sh", "-ec", PLANTING % ("own", "own")).ok()
    box.run("git", "-C", "own", "switch", "-q", "planted").ok()
    assert box.read("own/.envrc") == "planted\n"


@pytest.mark.promise(10)
def test_no_run_starts_while_its_commits_could_not_be_told_from_the_users(box):
    start_repository(box, "echo old >.envrc")
    assert box.run("echo", "ran").ok() == "ran\n"
    box.path("~/.local/state/pinfold/commits/lock").chmod(0)
    refused = box.run("echo", "ran")
    assert (refused.returncode, refused.stdout) == (125, "")
    assert "repositories cannot be recorded" in refused.stderr


def test_a_checkout_changes_held_files_to_the_users_own_content(box):
    start_repository(box, "echo old >.envrc && mkdir sub")
    box.native("sh", "-ec", BRANCHES).ok()
    script = """set -e; cd sub; git switch -q changed; cat ../.envrc ../.mcp.json; git status -s
        git -c alias.co=checkout co -q main; cat ../.envrc; git status -s
        for it in merge rebase cherry-pick; do git $it changed || echo $?; git status -s; done
        git merge -q removed"""
    assert box.shell(script).ok() == "new\n{}\nold\n1\n1\n1\n"
    assert box.native("git", "status", "-sb").ok() == "## main\n" and not box.path(".envrc").exists()


@pytest.mark.promise(8)
@pytest.mark.promise(10)
def test_a_checkout_that_cannot_change_a_held_file_fails_and_goes_back(box):
    start_repository(box, "echo old >.envrc")
    box.native("sh", "-ec", BRANCHES).ok()
    script = """git switch -q changed; blob=$(echo bad | git hash-object -w --stdin)
        git update-index --cacheinfo 100644,$blob,.envrc
        git branch planted $(git commit-tree -m Bad $(git write-tree)); git reset -q; git switch -q main
        echo mine >b; git add b; git switch -q planted; echo $?"""
    result = box.shell(script)
    assert result.ok() == "1\n" and "held, and not applied: .envrc" in result.stderr
    assert "after a checkout: .envrc in planted" in result.stderr
    assert box.native("git", "status", "-sb").ok() == "## main\nA  b\n" and box.read(".envrc") == "old\n"
    # The next run does not take that commit for the user's, nor write over the user's edit.
    box.write(".envrc", "edited\n")
    assert box.shell("git checkout -qf changed; echo $?; git branch --show-current").ok() == "1\nmain\n"
    assert box.read(".envrc") == "edited\n"


@pytest.mark.promise(8)
def test_a_push_takes_its_lfs_objects_along_after_the_first_track(box, need):
    need("git-lfs")
    start_repository(box, "git lfs install --skip-repo")
    script = """set -e; git init -q --bare $TMPDIR/r; git lfs track '*.bin' >&2; echo big >a.bin; git add -A
        git commit -qm Big; git push -q file://$TMPDIR/r main >&2; cat $TMPDIR/r/lfs/objects/*/*/*
        git clone -qb main file://$TMPDIR/r copy; cat copy/a.bin"""
    assert box.shell(script).ok() == "big\nbig\n" and box.denials() == []
    assert all("git lfs pre-push" in box.read(f"{it}/.git/hooks/pre-push") for it in (".", "copy"))


@pytest.mark.promise(8)
def test_a_git_that_no_shim_starts_pushes_its_lfs_objects(box, need):
    need("git-lfs")
    start_repository(box, "git lfs install --skip-repo")
    script = """set -e; git() { "$0" "$@"; }; git init -q --bare $TMPDIR/r; git lfs track '*.bin' >&2
        echo big >a.bin; git add -A; git commit -qm Big; git push -q file://$TMPDIR/r main >&2
        cat $TMPDIR/r/lfs/objects/*/*/*"""
    assert box.run("sh", "-c", script, need("git")).ok() == "big\n"


@pytest.mark.promise(8)
def test_held_files_follow_a_git_that_no_shim_starts(box, need):
    start_repository(box, "echo old >.envrc")
    box.native("sh", "-ec", BRANCHES).ok()
    script = """set -e; git() { "$0" "$@"; }
        git switch -q changed; echo third >a; git commit -qam Third; git show --format= --name-only
        git rm -q --cached .mcp.json; git status -s; git reset -q
        git reset -q removed; git status -s .envrc; git reset -q HEAD@{1}
        git switch -q removed; git add -A; git status -s
        git switch -q main; git reset -q --hard removed; git status -s
        env -i "$0" switch -q changed"""
    result = box.run("sh", "-c", script, need("git"))
    assert result.ok().splitlines() == ["a", "D  .mcp.json", "?? .mcp.json", "?? .envrc"]
    assert "git could not change these, so pinfold has: .envrc, .mcp.json" in result.stderr
    assert "change back" not in result.stderr
    assert box.native("git", "status", "-sb").ok() == "## changed\n" and box.read(".envrc") == "new\n"


@pytest.mark.promise(8)
def test_a_commit_that_takes_a_change_back_without_the_monitor_is_named(box, need):
    start_repository(box, "echo old >.envrc")
    box.native("sh", "-ec", BRANCHES).ok()
    script = """unset GIT_CONFIG_PARAMETERS; "$0" switch -q changed; echo first >a; "$0" commit -qam Back"""
    result = box.run("sh", "-c", script, need("git"), options=["-q"])
    assert "a commit has taken a branch's change back: .envrc, .mcp.json\n" in result.stderr


@pytest.mark.promise(8)
@pytest.mark.promise(10)
def test_no_git_commits_while_a_held_file_is_behind(box, need):
    start_repository(box, "echo old >.envrc")
    script = """git() { "$0" "$@"; }; blob=$(echo theirs | git hash-object -w --stdin)
        git update-index --cacheinfo 100644,$blob,.envrc
        git branch theirs $(git commit-tree -p HEAD -m Theirs $(git write-tree)); git reset -q
        git switch -q theirs; echo second >a
        git -c alias.ci=commit ci -qam Back || git add -A || echo stopped
        "$("$0" --exec-path)/git-commit" -qam Dashed
        git reset -q main -- .envrc; git switch -q main; git commit -qam Second; git log --format=%s
        git checkout -qf theirs"""
    result = box.run("sh", "-c", script, need("git"))
    assert result.stdout.split() == ["stopped", "Second", "Start"], result.stderr
    assert "would take a branch's change back: .envrc" in result.stderr
    assert "held, and not applied: .envrc" in result.stderr and box.read(".envrc") == "old\n"
    assert box.native("git", "show", "theirs:.envrc").ok() == "theirs\n"


@pytest.mark.promise(8)
def test_no_git_commits_while_the_index_cannot_be_compared(box, need):
    start_repository(box, "echo old >.envrc")
    box.native("sh", "-ec", BRANCHES).ok()
    script = """link() { mv .git/index .git/real; ln -s real .git/index; }
        link; "$0" switch -q changed; echo third >a; "$0" status -s a; "$0" commit -qam Back || echo stopped
        mv .git/real .git/index; "$0" commit -qam Third; git show --format= --name-only
        link; git switch -q main; echo $?"""
    result = box.run("sh", "-c", script, need("git"))
    assert result.ok().splitlines() == [" M a", "stopped", "a", "1"], result.stderr
    cause = f"{box.path('.git/index')}: Too many levels of symbolic links"
    assert result.stderr.count(f"could not be compared with git's index ({cause})") == 3, result.stderr
    assert box.native("git", "show", "changed:.envrc").ok() == "new\n"


@pytest.mark.promise(8)
def test_held_files_follow_where_heads_log_is_a_link_and_after_a_repair(box, need):
    start_repository(box, "echo old >.envrc")
    box.native("sh", "-ec", f"{BRANCHES}; mv .git/logs/HEAD .git/log; ln -s ../log .git/logs/HEAD").ok()
    script = """set -e; "$0" switch -q changed; echo third >a; "$0" commit -qam Third
        git show --format= --name-only; "$0" switch -q main; echo junk >.git/index
        git reset -q --hard || rm .git/index; git status >/dev/null; cat .envrc
        git reset -q; git commit -qam Empty --allow-empty; git show --format= --name-only; git status -s"""
    result = box.run("sh", "-c", script, need("git"))
    assert result.ok() == "a\nnew\n" and box.read(".envrc") == "old\n", result.stderr
    assert "could not be checked for a branch's change that they took back" in result.stderr


def test_undo_leaves_what_the_user_did_after_the_run(box):
    for name in ("run's", "mine", "both", "gone"):
        box.write(name, "first")
    box.shell("""echo run >"run's"; echo run >both; rm gone; mkdir new; touch new/a""").ok()
    for name in ("mine", "both", "added", "new/b"):
        box.write(name, "user")
    assert "mine" not in box.pinfold("diff", "--names").ok()
    undone = box.pinfold("undo", "--yes")
    assert undone.returncode == 1 and "leaving both" in undone.stderr and not box.path("new/a").exists()
    assert [box.read(it) for it in ("run's", "gone", "mine", "both", "added", "new/b")] == ["first"] * 2 + [
        "user"
    ] * 4
    box.pinfold("undo", "--yes", "--force").ok()
    assert [box.read(it) for it in ("both", "mine")] == ["first", "user"]
    box.pinfold("undo", "--yes", "--snapshot", "1").ok()
    assert box.read("mine") == "first" and not box.path("new").exists()


@pytest.mark.promise(9)
def test_undo_shows_what_the_user_did_during_the_run_and_can_bring_it_back(box):
    start_repository(box, "echo old >.envrc && echo old >.mcp.json")
    box.native(
        "sh", "-ec", "git switch -qc new; echo new >.mcp.json; git commit -qam New; git switch -q -"
    ).ok()
    process = box.start("sh", "-c", "git switch -q new; touch $(seq 50); echo up; read _")
    assert process.stdout.readline() == "up\n"
    box.native("sh", "-ec", "echo mine >a; git commit -qm Mine a; echo mine | tee z >.envrc").ok()
    process.communicate("\n")
    asked = box.pinfold("undo")
    lines = [it.split(maxsplit=1) for it in asked.stdout.splitlines()]
    assert ["revert", "a"] in lines and ["remove", "z"] in lines and ".envrc" not in asked.stdout
    assert "take back  commit: Mine" in asked.stdout and "may be yours" in asked.stdout
    assert asked.returncode and box.read("z") == "mine\n"
    assert "pinfold undo --snapshot 2" in box.pinfold("undo", "--yes").ok()
    assert [box.read(it) for it in ("a", ".envrc", ".mcp.json")] == ["first\n", "mine\n", "old\n"]
    box.pinfold("undo", "--yes", "--snapshot", "2", "z").ok()
    assert box.read("z") == "mine\n" and not box.path("1").exists()
    box.pinfold("undo", "--yes", "--snapshot", "2").ok()
    assert box.native("sh", "-ec", "git fsck; git log -1 --format=%s; cat a").ok() == "Mine\nmine\n"


@pytest.mark.promise(9)
def test_undo_covers_granted_paths_and_a_protected_file_whose_folder_was_replaced(box):
    for name in "ab":
        box.write(f"{name}/x.key", name)
    for name in ("data/a", "data/sub/b", "single", "closed"):
        box.write(box.outside / name, "first")
    grants = [str(box.outside / it) for it in ("data", "single", "new")]
    box.configure(filesystem={"write": grants, "deny_write": ["*.key"]})
    script = 'mv a $TMPDIR/a; mv b a; cd "$1"; rm -r data/*; echo run | tee data/c new >single'
    result = box.shell(script, box.outside)
    assert result.ok() == "" and "2 files changed, 3 deleted, 2 added" in result.stderr
    assert "does not cover" not in result.stderr and f"{box.outside}/data/sub/b" in box.pinfold("diff").ok()
    box.pinfold("undo", "--yes", box.outside / "single").ok()
    assert box.read(box.outside / "single") == "first" and (box.outside / "new").exists()
    box.pinfold("undo", "--yes")
    found = {str(it.relative_to(box.outside)) for it in box.outside.rglob("*")}
    assert found == {"data", "data/a", "data/sub", "data/sub/b", "single", "closed"}
    assert [box.read(it) for it in (box.outside / "data/sub/b", "a/x.key", "b/x.key")] == ["first", "a", "b"]


@pytest.mark.promise(10)
def test_a_file_called_head_is_written_where_git_cannot_take_it_for_its_own(box):
    attempts = {it: f"open('{it}', 'w')" for it in ("head", "commondir")} | {"refs": "os.mkdir('refs')"}
    box.write("head", "mine")
    assert box.attempt(attempts) == {"head": "ok", "commondir": "EPERM", "refs": "EPERM"}
    box.mkdir("refs")
    assert box.attempt({"head": attempts["head"]}) == {"head": "EPERM"}


@pytest.mark.promise(9)
@pytest.mark.parametrize("is_linked", [False, True])
def test_undo_brings_back_the_repository_and_ignored_files(box, is_linked):
    start_repository(box, "echo data >.gitignore")
    if is_linked:
        script = 'mkdir "$1"/main; mv .git .gitignore a "$1"/main; git -C "$1"/main worktree add -q "$PWD"'
        box.native("sh", "-ec", script, "sh", box.outside).ok()
    box.write("data/large", data := "row\n" * 20_000)
    result = box.shell('it=$(git rev-parse --git-common-dir); rm -rf "$it"/objects "$it"/refs data')
    assert result.ok() == "" and box.native("git", "fsck").returncode and " deleted" in result.stderr
    assert len(list(box.path("~/.local/state/pinfold/snapshots").glob("*/clones/*"))) == 1
    box.write("a", "edited\n")
    box.pinfold("undo", "--yes").ok()
    assert box.native("sh", "-ec", "git fsck; git status -s; git log --format=%s").ok() == " M a\nStart\n"
    assert box.read("data/large") == data


def test_a_gateway_on_localhost_gets_the_key_that_the_run_never_holds(box, serve):
    gateway = serve(HttpServer())
    box.configure(presets=["claude-code"])
    variables = {
        "ANTHROPIC_BASE_URL": f"http://localhost:{gateway.port}",
        "ANTHROPIC_API_KEY": "dummy-api-key",
    }
    ask = 'curl -sSf -H "x-api-key: $ANTHROPIC_API_KEY" $ANTHROPIC_BASE_URL/'
    result = box.shell(f"env; {ask} && ! {ask} --noproxy '*'", env=variables)
    assert gateway.greeting in result.ok() and "dummy-api-key" not in result.stdout
    assert [it.headers["x-api-key"] for it in gateway.requests] == ["dummy-api-key"]


def test_a_question_about_a_host_waits_for_its_answer(box, sites):
    box.configure(network=network(sites.ok.endpoint) | {"allow": [], "ask": [sites.ok.endpoint]})
    process = box.start("curl", "-sS", sites.ok.url)
    question = json.loads(wait_for(lambda: box.quickly("approve", "--list", "--json").ok()))
    assert not sites.ok.arrivals
    box.quickly("approve", question["id"], "--once").ok()
    assert sites.ok.greeting in process.communicate()[0]


def test_doctor_passes_where_the_profile_holds(box, need):
    need("git")
    # A workspace in /tmp would have another name on a Mac.
    report = box.pinfold("doctor", "--json", env={"TMPDIR": box.outside}).json()
    assert report["wall"] == "seatbelt" and [it["passed"] for it in report["tools"]] == [True]
