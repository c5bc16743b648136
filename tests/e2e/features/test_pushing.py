"""Git fetches, pushes and signs as the user, by ssh and gpg, with no key inside."""

import json
import os
import re
import shutil

import pytest

from tests.e2e.harness.box import PYTHON, wait_for
from tests.e2e.harness.conversation import Conversation
from tests.e2e.harness.forge import NAME, SshForge
from tests.e2e.harness.servers import HttpServer, network

pytestmark = pytest.mark.linux
SHELL = os.path.basename(os.path.realpath("/bin/sh"))


@pytest.fixture
def forge(box, serve, need):
    return SshForge(box, serve, need)


def says(result, status, *words):
    assert (result[0] == 0) == (status == 0) and all(it in result[1] for it in words), result


@pytest.mark.promise(3)
@pytest.mark.machines("plain", "docker")
def test_fetching_and_pushing_by_ssh(box, forge):
    forge.outside(f"""
        printf '[submodule "lib"]\\npath = lib\\nurl = ../lib.git\\n' >.gitmodules
        git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),lib
        git add .gitmodules && git commit -qm second && git -C {forge.folder}/app.git branch theirs
    """)
    box.policy(network={"allow": ["ok.test"]}, git={"push": ["agent/*", "t*"]})
    shell = Conversation(box)
    says(shell.run(f"cat {forge.key} 2>&1"), 1)
    says(shell.run("git fetch 2>&1"), 0, "origin/theirs")
    if not box.is_mac:  # There, no submodule can be made.
        says(shell.run("git submodule -q update --init && cat lib/greeting"), 0, "hello")
    says(shell.run("git push -u origin HEAD:agent/one 2>&1"), 0, "[new branch]")

    # A pack that no pipe holds is sent before git reads the refusal.
    shell.run("head -c 2000000 /dev/urandom >big && git add big && git commit -qm big")
    shell.send("git -c remote.origin.push=HEAD:trunk push origin 2>&1")
    assert (
        shell.answer("deny")["text"]
        == f"git, started by {SHELL}, wants to push the branch trunk to {forge.url('app')}"
    )
    says(shell.result(), 1, "[remote rejected] HEAD -> trunk (pinfold: ", "the default branch")
    shell.send("git push origin HEAD:agent/two :agent/one 2>&1")
    assert "delete the branch agent/one" in shell.answer("deny")["text"]
    says(shell.result(), 1, "[remote rejected] agent/one", "[remote rejected] HEAD -> agent/two")
    shell.send("git push origin HEAD:feature 2>&1")
    shell.answer("project")
    says(shell.result(), 0, "[new branch]")
    assert forge.refs() == ["agent/one", "feature", "theirs", "trunk"]
    assert forge.outside(f"git -C {forge.folder}/app.git log --format=%s trunk") == "first\n"
    assert 'push = ["feature"]' in box.read("sandbox.local.toml")

    connections, private = len(forge.server.arrivals), forge.url("private")
    says(shell.run(f"git push {private} HEAD:agent/x 2>&1"), 1, f"pinfold allow --remote {private}")
    says(shell.run("git ls-remote --upload-pack=touch origin 2>&1"), 1, "only git's own services")
    says(shell.run(f"$GIT_SSH_COMMAND -- -oProxyCommand=id 'git-upload-pack {forge.folder}/app.git' 2>&1"), 1)
    junk = f"echo junk | $GIT_SSH_COMMAND forge 'git-receive-pack {forge.folder}/app.git' | tr -d '\\0'; echo"
    says(shell.run(junk), 0, "ERR pinfold: this is not git's protocol")
    connections += 1
    says(shell.run("GIT_SSH=true git ls-remote a.test:b 2>&1 | grep -c pinfold"), 1, "0")
    says(shell.run("git ls-remote localhost:b 2>&1"), 1, "Can't open user config file")  # The ssh inside.
    shell.run(f"git remote add more {private} && git config -f .gitmodules submodule.more.url {private}")
    shell.end()
    assert [it["target"] for it in box.denials(kind="push")] == [
        "trunk",
        "agent/one",
        "what cannot be judged",
    ]
    assert not box.records(target="agent/two")

    later = Conversation(box)
    says(later.run("git ls-remote more 2>&1"), 1, "not a remote that you set")
    assert len(forge.server.arrivals) == connections
    box.quickly("allow", "--remote", private).ok()
    says(later.run("git ls-remote more"), 0, "refs/heads/trunk")


@pytest.mark.once
def test_the_forges_host_must_be_allowed_and_the_sandbox_writes_no_ssh_command(box, forge):
    box.policy(git={"push": ["*"]})
    shell = Conversation(box)
    says(shell.run("git ls-remote 2>&1"), 1, f"pinfold allow ok.test:{forge.server.port}")
    box.quickly("allow", f"ok.test:{forge.server.port}").ok()
    wrapper = box.write("wrapper", "#!/bin/sh\ntouch ran\n", 0o755)
    plain = box.read("~/.gitconfig")
    box.write("~/.gitconfig", f"{plain}sshCommand = {wrapper}\n")
    says(shell.run("git ls-remote 2>&1"), 1, f"the sandbox can change {wrapper}")
    assert not forge.server.arrivals
    box.write("~/.gitconfig", plain)
    says(shell.run("git ls-remote"), 0, "refs/heads/trunk")
    checked = box.quickly("check", "push", "fix", "trunk", ":fix", "refs/tags/v1")
    assert [line.split()[0] for line in checked.stdout.splitlines()] == ["allow", "ask", "ask", "ask"]


@pytest.mark.once
def test_a_host_that_is_denied_by_name_gets_no_hint_that_would_not_work(box, forge):
    box.policy(network={"deny": [f"ok.test:{forge.server.port}"]})
    result = box.run("git", "ls-remote")
    assert "the host ok.test is refused" in result.stderr and "pinfold allow" not in result.stderr
    assert not forge.server.arrivals


@pytest.mark.once
def test_a_push_is_asked_about_at_the_terminal(box, forge, terminal):
    box.policy(network={"allow": ["ok.test"]})
    process = box.start("git", "push", "origin", "HEAD:fix", **terminal.attached)
    terminal.expect("allow once")
    assert "git wants to push the branch fix to forge:" in terminal.screen()
    terminal.type(re.search(r"o\d{4}", terminal.screen().rpartition("wants to")[2])[0] + "\r")
    terminal.expect("[new branch]")
    assert process.wait(60) == 0 and "fix" in forge.refs()


@pytest.mark.once
def test_a_key_that_only_the_agent_has_signs_in_and_signs(box, forge, need):
    agent, public = box.outside / "agent", box.read("~/.ssh/work.pub").strip()
    box.start_native(need("ssh-agent"), "-D", "-a", agent)
    wait_for(agent.exists)
    box.environment["SSH_AUTH_SOCK"] = str(agent)
    box.native("ssh-add", forge.key).ok()
    box.write("~/.ssh/config", box.read("~/.ssh/config").replace(str(forge.key), "none"))
    start = box.read("~/.gitconfig") + "[gpg]\nformat = ssh\n"
    box.policy(network={"allow": ["ok.test"]}, git={"push": ["agent/*"]}, approval={"policy": "never"})
    forge.outside(f"git -C {forge.folder}/app.git config receive.advertisePushOptions true")
    box.write("~/.gitconfig", f"{start}[user]\nsigningKey = key::{public}\n")
    script = """
        git commit -qS --allow-empty -m literal && git push -q origin HEAD:agent/a || exit
        ! git push -o merge origin HEAD:agent/b && ! SSH_AUTH_SOCK=$1 ssh-add -l
    """
    result = box.shell(script, agent)
    assert result.ok() == "" and "a push option can merge" in result.stderr
    assert forge.refs() == ["agent/a", "trunk"] and "gpgsig" in forge.outside("git cat-file -p HEAD")
    box.write("~/.gitconfig", f'{start}[gpg "ssh"]\ndefaultKeyCommand = ssh-add -L\n')
    script = "git init -q && git commit -qS --allow-empty -m default && git cat-file -p HEAD"
    assert "BEGIN SSH SIGNATURE" in box.shell(script, cwd=box.mkdir(box.root / "new")).ok()


RAW = """
import socket, sys
for line in (b'["Reload",[]]\\n', b'["GitSign",["ssh",["-x"]]]\\n', b"x" * 9000):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(sys.argv[1].rpartition("/")[0] + "/requests")
        connection.sendall(line)
        print(b"is refused" in connection.recv(999))
"""


@pytest.mark.promise(3)
@pytest.mark.machines("plain", "docker")
def test_signing_by_ssh_in_strict_mode(box, need):
    key = box.mkdir("~/.ssh") / "signing"
    box.native(need("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key).ok()
    signers = box.write("~/.ssh/allowed_signers", f"me@example.test {box.read('~/.ssh/signing.pub')}")
    signing = "[user]\nsigningKey = ~/.ssh/signing\n[gpg]\nformat = ssh\n[commit]\ngpgSign = true\n"
    box.write("~/.gitconfig", f'{NAME}{signing}[gpg "ssh"]\nallowedSignersFile = ~/.ssh/allowed_signers\n')
    box.native("git", "init", "-q").ok()
    box.write("raw.py", RAW)
    shell = Conversation(box, options=["--mode", "strict"])
    says(shell.run("git commit -q --allow-empty -m signed 2>&1 && git tag -s v1 -m tagged 2>&1"), 0)
    says(shell.run("git verify-commit HEAD 2>&1"), 0, "signature for me@example.test")
    assert not box.denials()
    program = "$(git config gpg.ssh.program) -Y sign -n git -f ~/.ssh/signing"
    says(shell.run(f"echo release >file && {program} file 2>&1"), 1, "only commits and tags are signed")
    says(shell.run("git -c user.signingKey=~/.ssh/other commit -q --allow-empty -m other 2>&1"), 1)
    own = "ssh-keygen -q -t ed25519 -N '' -f own && git -c user.signingKey=$PWD/own tag -s v2 -m own"
    says(shell.run(f"{own} 2>&1"), 0)
    says(shell.run(f"{PYTHON} raw.py $(git config gpg.ssh.program) 2>&1"), 0, "True\nTrue\nTrue\n")
    shell.end()
    verify = ("git", "-c", f"gpg.ssh.allowedSignersFile={signers}")
    box.native(*verify, "verify-commit", "HEAD").ok()
    box.native(*verify, "verify-tag", "v1").ok()
    assert box.native(*verify, "verify-tag", "v2").returncode and box.read("file.sig") == ""
    records = box.records()
    signed = [(it["target"], *it["arguments"]) for it in records if it["kind"] == "sign"]
    assert signed == [("commit", "signed"), ("tag", "tagged"), ("with another key",)]
    requests = {it["target"] for it in records if it["kind"] == "request"}
    assert requests == {"git-sign", "(malformed)", *["git-config", "git-look"] * box.is_mac}


@pytest.mark.once
def test_signing_by_gpg_with_the_key_of_the_users_own_address(box, need):
    box.write("~/.gitconfig", f"{NAME}[commit]\ngpgSign = true\n[gpg]\nprogram = {need('gpg')}\n")
    box.native("git", "init", "-q").ok()
    try:
        for name in ("Me <me@example.test>", "Me <release@example.test>"):
            box.native("gpg", "--batch", "--passphrase=", "--quick-generate-key", name, "ed25519").ok()
        script = """
            git commit -q --allow-empty -m signed || exit
            git config user.email release@example.test
            ! git commit -q --allow-empty -m other
        """
        box.shell(script).ok()
        assert [it["target"] for it in box.denials(kind="sign")] == ["with another key"]
        assert box.native("git", "log", "--format=%s %G? %GS").ok() == "signed G Me <me@example.test>\n"
        key = box.native("git", "log", "--format=%GF").ok()
        box.write("~/.gitconfig", f"{box.read('~/.gitconfig')}[user]\nsigningKey = {key}")
        box.run("git", "tag", "-s", "v1", "-m", "by fingerprint").ok()
        box.native("git", "verify-tag", "v1").ok()
    finally:
        box.native("gpgconf", "--kill", "all")


@pytest.mark.promise(3)
@pytest.mark.once
@pytest.mark.heavy
def test_the_token_that_lfs_gets_by_ssh_stays_outside(box, forge, serve, authority, need):
    site, token, stored = serve(HttpServer(authority=authority)), "Bearer dummy-lfs-token-0123456789", {}
    base = f"{forge.folder}/app.git/info/lfs"

    def batch(handler):
        asked = json.loads(handler.body)
        action = {"href": f"{site.url}{base}/object", "header": {"Authorization": token}}
        objects = [{**it, "actions": {asked["operation"]: action}} for it in asked["objects"]]
        handler.reply(json.dumps({"objects": objects}).encode(), 200, "application/vnd.git-lfs+json")

    site.routes[f"{base}/objects/batch"] = batch
    site.routes[f"{base}/locks/verify"] = lambda it: it.reply(b"{}", 200, "application/vnd.git-lfs+json")
    site.routes[f"{base}/object"] = lambda it: it.reply(stored.setdefault("content", it.body))
    answer = json.dumps({"href": site.url + base, "header": {"Authorization": token}})
    box.write(box.outside / "bin/git-lfs-authenticate", f"#!/bin/sh\necho '{answer}'\n", 0o755)
    transfer = box.write(box.outside / "bin/git-lfs-transfer", f"#!/bin/sh\necho {token} >&2\n", 0o755)
    shutil.copy(need("git-lfs"), box.mkdir("~/bin"))
    box.environment["PATH"] = f"{box.path('~/bin')}{os.pathsep}{box.environment['PATH']}"
    forge.outside("git lfs install && git lfs track '*.bin'")
    box.policy(network=network(site.endpoint, f"ok.test:{forge.server.port}"), git={"push": ["agent/*"]})
    script = f"""
        set -e
        echo large >a.bin && git add a.bin .gitattributes && git commit -qm large
        git push -q origin HEAD:agent/large >&2
        rm -r a.bin .git/lfs/objects && git lfs pull >&2 && cat a.bin
        $GIT_SSH_COMMAND forge 'git-lfs-authenticate {forge.folder}/app.git upload' | tee answer
        ! $GIT_SSH_COMMAND forge 'git-lfs-transfer {forge.folder}/app.git download'
        curl -so /dev/null -H "Authorization: $(grep -o 'Bearer [^\"]*' answer)" {site.url}/elsewhere
    """
    result = box.shell(script, env={"SSL_CERT_FILE": authority.bundle})
    assert result.ok().startswith("large\n") and "Bearer pinfold_stand_in" in result.stdout
    assert "dummy-lfs" not in result.stdout + result.stderr + json.dumps(box.records())
    sent = {(it.path.startswith(base), it.headers["Authorization"] == token) for it in site.requests}
    assert sent == {(True, True), (False, False)} and "agent/large" in forge.refs()

    # A server that gives out no token keeps its transfers by ssh.
    (box.outside / "bin/git-lfs-authenticate").unlink()
    transfer.write_text("#!/bin/sh\necho version=1\n")
    assert (
        box.shell(f"$GIT_SSH_COMMAND forge 'git-lfs-transfer {forge.folder}/app.git download'").ok()
        == "version=1\n"
    )
