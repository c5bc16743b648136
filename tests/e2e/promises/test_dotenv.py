"""Promise 3: a project's `.env` files read as masked copies, whatever the user's editor does to them."""

import signal

import pytest

from tests.e2e.harness.box import wait_for
from tests.e2e.harness.conversation import Conversation
from tests.e2e.promises import test_home
from tests.e2e.promises.test_home import DUMMY

lived_in = test_home.lived_in


@pytest.mark.promise(3)
def test_dotenv_files_read_masked_and_cannot_be_changed_or_brought_into_view(lived_in, need):
    box, git = lived_in, need("git")
    box.write("tracked/.env", "API_TOKEN=public-for-tests # kept\n")
    box.write(".gitignore", ".env*\n")
    for words in (
        "init",
        "add -f tracked .gitignore",
        "-c user.name=T -c user.email=t@t.test commit -m First",
    ):
        box.native(git, *words.split()).ok()
    names = [".env", ".env.local", "a/b/c/.env", "a/.envrc"]
    for name in (*names, ".env.example"):
        box.write(name, f"export PORT=3000\r\nexport API_TOKEN='{DUMMY}'\r\n")
    box.write("a/.env.broken", f"\0{DUMMY}")
    script = f"""
        cat {" ".join(names)} a/.env.broken
        git status --porcelain
        for change in 'cp .env.example .env' 'rm .env' 'mv .env moved' 'ln .env linked' 'mv a node_modules' \\
            'sed -i s/3/4/ .env'; do $change && echo "did $change"; done
        cp .env copy && cmp .env copy && echo copied; rm copy
        cat moved linked; grep -c {DUMMY} .env.example
        echo OWN_TOKEN=abcdefgh12345678 > .env.test; sleep 0.2; cat .env.test
        git update-index --add --cacheinfo 100644,$(git rev-parse :.gitignore),.env; chmod 0 a/b
    """
    first = box.shell(script)
    assert first.ok().count("PORT=3000") == 4 and DUMMY not in first.stdout and "did" not in first.stdout
    assert first.stdout.endswith("\n1\nOWN_TOKEN=abcdefgh12345678\n") and " M " not in first.stdout
    assert (
        "copied" in first.stdout
        and "read as stand-ins" in first.stderr
        and "a/.env.broken is not UTF-8" in first.stderr
    )
    box.quickly("storage", "--clear", "home").ok()
    second = box.shell("chmod 755 a/b; cat .env a/b/c/.env; git diff --stat tracked")
    assert "PORT=3000" in second.stdout and DUMMY not in second.stdout and "tracked" not in second.stdout
    assert all(DUMMY in box.read(name) for name in names)
    checked = box.quickly("check", "read", ".env", "tracked/.env").stdout.splitlines()
    assert "masked copy" in checked[0] and checked[1].startswith("allow")


@pytest.mark.parametrize("own_list", ["~/.config/git/ignore", "~/ignored"])
def test_git_leaves_a_masked_file_alone_so_that_no_checkout_replaces_the_real_one(lived_in, need, own_list):
    box, names = lived_in, [".env", "a [b]/.env"]
    need("git")
    box.write(own_list, "*.log\n")
    named = "[core]\nexcludesFile = ~/ignored\n" * (own_list == "~/ignored")
    box.write("~/.gitconfig", f"[user]\nname = T\nemail = t@t.test\n{named}")
    box.native("sh", "-ec", "git init -q; git commit -q --allow-empty -m First").ok()
    for name in (*names, "noise.log"):
        box.write(name, f"TOKEN={DUMMY}\n")
    script = "touch new; git stash -qu; git clean -fdq; git stash pop >&2; git add -A; git commit -qm All"
    assert box.shell(f"set -e; {script}; git ls-files").ok() == "new\n"
    box.native("git", "reset", "--hard").ok()
    assert all(DUMMY in box.read(name) for name in names)


def test_a_dotenv_file_that_the_user_saves_during_a_run_stays_masked(lived_in):
    box = lived_in
    box.write(".env", f"TOKEN={DUMMY}\n")
    process = box.start("sh", "-c", 'while read -r name; do cat "$name" | tr -d "\\n"; echo; done')

    def inside(name):
        process.stdin.write(f"{name}\n")
        process.stdin.flush()
        return process.stdout.readline()

    def is_masked(name, version):
        return f"V={version}" in (seen := inside(name)) and DUMMY not in seen

    assert "TOKEN=" in inside(".env")
    box.write("draft", f"V=1\nTOKEN={DUMMY}\n").rename(box.path(".env"))
    assert is_masked(".env", 1)
    box.write(".env", f"V=2\nTOKEN={DUMMY}\n")
    wait_for(lambda: is_masked(".env", 2))
    box.write("new/service/.env", f"V=3\nTOKEN={DUMMY}\n")
    wait_for(lambda: is_masked("new/service/.env", 3))
    process.communicate()


@pytest.mark.promise(3)
@pytest.mark.machines("plain", "docker")
def test_drafts_read_as_empty_and_git_refuses_a_masked_copy(lived_in, need):
    box, secret = lived_in, f"TOKEN={DUMMY}\n"
    box.native(need("git"), "init", "-q").ok()
    drafts = [".env~", "#.env#", ".env.swp", "..env.un~", ".env___jb_tmp___", ".env.~1~"]
    for name in (".env", ".env-old", *drafts):
        box.write(name, secret if name in (".env", ".env-old") else f"\0{secret}")
    box.symlink("web/.env", box.write("settings/local", secret))
    shell = Conversation(box)
    assert shell.run("cat " + " ".join(f"'{it}'" for it in drafts)) == (0, "")
    assert shell.run("cat .env-old web/.env settings/local | grep -c stand_in") == (0, "3\n")
    for adding in ("git add -f .env", "git add -f .", "cp .env copy; git add copy"):
        assert shell.run(adding)[0] == 128
    assert shell.run("echo plain >copy; git add -A; git ls-files") == (0, "copy\nweb/.env\n")
    assert "would store the masked copy of .env" in shell.run("pinfold log")[1]

    def reads(name):
        """By the shell that is running already."""
        return shell.run(f"read -r line <'{name}'; echo $line")[1]

    box.write(".env", f"OLD=1\n{secret}")
    assert shell.run("head -n 1 .env") == (0, "OLD=1\n")
    box.write(".env", secret)
    assert "stand_in" in shell.run("head -n 1 .env")[1]
    # As after Ctrl-Z. Without namespaces a read would wait for the supervisor.
    if box.has_namespaces:
        shell.process.send_signal(signal.SIGSTOP)
    box.write("draft", secret).rename(box.path(".env"))
    wait_for(lambda: "stand_in" in reads(".env"))
    box.path(".env").rename(box.path(".env~"))
    box.write(".env", f"NEW=1\n{secret}")
    box.write(".env.swo", secret)
    wait_for(lambda: DUMMY not in reads(".env") + reads(".env.swo") + reads(".env~"))
    shell.process.send_signal(signal.SIGCONT)
    assert shell.run("head -n 1 .env") == (0, "NEW=1\n") and "is closed" not in shell.end()


def plant(name):
    """Puts the name in git's index, with the content of another file."""
    return f"git update-index --add --cacheinfo 100644,$(git rev-parse :example),{name}"


@pytest.fixture
def project(lived_in, need):
    lived_in.write("example", "TOKEN=\n")
    lived_in.write("tracked/.env", "TOKEN=\n")
    need("git")
    lived_in.native("sh", "-ec", "git init -q; git add -A").ok()
    return lived_in


@pytest.mark.promise(3)
@pytest.mark.once
@pytest.mark.parametrize(("value", "mode"), [("", 0o600), (DUMMY, 0o400)])
def test_a_file_stays_masked_though_the_record_of_it_could_not_be_written(project, value, mode):
    """With mode 600 the record can still be emptied, as on a full disk. That file is the example's copy."""
    box, shell = project, Conversation(project)
    assert shell.run("true")[0] == 0
    (record,) = box.path("~/.local/state/pinfold/dotenv").iterdir()
    record.chmod(mode)
    record.parent.chmod(0o500)
    box.write(".env", f"TOKEN={value}\n")
    wait_for(lambda: "stand_in" in shell.run("cat .env")[1] if value else not record.stat().st_size)
    assert shell.run(plant(".env")) == (0, "")
    shell.end()
    record.parent.chmod(0o700)
    assert box.run("cat", "tracked/.env").ok() == "TOKEN=\n"
    box.write(".env", f"TOKEN={DUMMY}\n")
    assert "stand_in" in box.run("cat", ".env").ok()


@pytest.mark.promise(3)
@pytest.mark.once
def test_a_run_does_not_start_if_nothing_can_be_recorded_of_an_untracked_file(project):
    box = project
    folder = box.mkdir("~/.local/state/pinfold/dotenv")
    folder.chmod(0o500)
    assert box.run("cat", "tracked/.env").ok() == "TOKEN=\n"
    box.write(".env", f"TOKEN={DUMMY}\n")
    refused = box.shell(plant(".env"))
    assert refused.returncode == 125 and "cannot record that .env is untracked" in refused.stderr
    folder.chmod(0o700)
    assert "stand_in" in box.run("cat", ".env").ok()


@pytest.mark.promise(3)
@pytest.mark.once
def test_a_name_in_the_index_counts_only_at_the_first_launch(project):
    box = project
    box.write("tracked/.env", "TOKEN=edited-for-tests # kept\n")
    assert "masked" not in box.quickly("check", "read", "tracked/.env").stdout
    box.shell(plant(".env")).ok()
    box.write(".env", f"TOKEN={DUMMY}\n")
    box.write(".env.test", "TOKEN=\n")
    box.native("git", "add", ".env.test").ok()
    result = box.shell("echo A=1 >>.env.test && cat tracked/.env .env")
    assert "# kept" in result.ok() and "stand_in" in result.stdout and DUMMY not in result.stdout


@pytest.mark.promise(3)
@pytest.mark.once
def test_an_empty_file_that_git_brings_is_left_alone_until_it_is_filled(project):
    box = project
    box.run("true").ok()
    box.write(".env", "")
    box.native("git", "add", ".env").ok()
    box.shell("rm .env && git checkout -q .env").ok()
    box.write(".env", f"TOKEN={DUMMY}\n")
    assert "stand_in" in box.run("cat", ".env").ok()


@pytest.mark.linux
@pytest.mark.promise(3)
def test_a_file_that_git_brings_during_a_run_is_shown_once_the_index_has_it(project):
    """A checkout writes the index last."""
    box, shell = project, Conversation(project)
    assert shell.run("sleep 1")[0] == 0  # Until then the run only polls.
    for name in ("new/.env", "new/.env.local"):
        box.write(name, f"TOKEN={DUMMY} # {name}\n")
        wait_for(lambda name=name: "stand_in" in shell.run(f"cat {name}")[1])
    box.native("git", "add", "new/.env").ok()
    wait_for(lambda: DUMMY in shell.run("cat new/.env")[1], 20)
    assert "stand_in" in shell.run("cat new/.env.local")[1]
    shell.end()
