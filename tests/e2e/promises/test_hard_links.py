"""Files with several names: as outside if all are writable, else split whole, or refused while open."""

import os

import pytest

from tests.e2e.harness.box import PYTHON
from tests.e2e.harness.conversation import Conversation
from tests.e2e.harness.patches import patch

pytestmark = [
    pytest.mark.linux,
    pytest.mark.promise(8),
    pytest.mark.machines("plain", "docker", "no-userns+linux-5.15"),
]

CHANGES = {
    "append": "open({!r}, 'a').write('two')",
    "rewrite": "open({!r}, 'w').write('two')",
    "read-only truncate": "os.open({!r}, os.O_RDONLY | os.O_TRUNC)",
    "truncate": "os.truncate({!r}, 1)",
    "chmod": "os.chmod({!r}, 0o600)",
    "utime": "os.utime({!r}, (1, 1))",
    "setxattr": "os.setxattr({!r}, 'user.new', b'x')",
    "reopen": "open('/dev/fd/%d' % os.open({!r}, os.O_PATH), 'a').write('two')",
}
LIMITS = "from fsguard.linux.gate.calls import hard_links; hard_links"


def facts(path):
    status = path.stat()
    attributes = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return status.st_mode, status.st_mtime_ns, attributes, path.read_bytes()


def link(box, original, name):
    box.mkdir(box.path(name).parent)
    os.link(box.path(original), box.path(name))
    return box.path(name)


def test_a_file_whose_names_are_all_writable_changes_under_each(box):
    listed = box.mkdir(box.root / "listed")
    twins = {way: link(box, box.write(way, "one"), f"far/away/{way}") for way in CHANGES}
    twins["listed"] = link(box, box.write("listed", "one"), listed / "twin")
    before = {way: (path.stat().st_ino, facts(path)) for way, path in twins.items()}
    tries = {way: code.format(way) for way, code in CHANGES.items()}
    tries["listed"] = CHANGES["append"].format("listed")
    tries["moved"] = "os.rename('far', 'near'); os.chmod('chmod', 0o640); os.rename('near', 'far')"
    tries["its first name gone"] = (
        "fd = os.open('a', os.O_CREAT); os.link('a', 'b'); os.unlink('a'); os.rename('b', 'c')\n"
        "os.fchmod(fd, 0o604)"
    )
    tries["linked for the next run"] = "open('p', 'w').write('one\\n'); os.link('p', 'q')"
    with twins["append"].open():
        assert box.attempt(tries, options=["--allow-write", listed]) == dict.fromkeys(tries, "ok")
    for way, (inode, old) in before.items():
        assert box.path(way).stat().st_ino == twins[way].stat().st_ino == inode and facts(twins[way]) != old
    assert box.path("c").stat().st_mode & 0o777 == 0o604
    assert box.shell("echo two >>p; cat q").ok() == "one\ntwo\n"


@pytest.mark.promise(2)
def test_a_name_elsewhere_never_changes_and_the_writable_ones_get_a_whole_copy(box):
    stored = {way: box.write(box.outside / way, "one") for way in CHANGES}
    stored["protected"] = box.write(".mcp.json", "one")
    stored["sparse"] = sparse = box.write(box.outside / "sparse", "start", 0o750)
    stored["read-only"] = box.write(box.outside / "read-only", "one", 0o444)
    stored["same mode"] = box.write(box.outside / "same mode", "one")
    with sparse.open("r+b") as file:
        os.pwrite(file.fileno(), b"middle", 4 << 20)
        file.truncate(8 << 20)
    os.setxattr(sparse, "user.colour", b"red")
    os.utime(sparse, ns=(10**9, 2 * 10**9 + 5))
    for way, path in stored.items():
        link(box, path, way)
    twin = link(box, "append", "deep/twin")
    before = {way: facts(path) for way, path in stored.items()}
    tries = {way: CHANGES.get(way, CHANGES["append"]).format(way) for way in stored}
    tries |= {"sparse": "open('sparse', 'r+')", "same mode": "os.chmod('same mode', 0o644)"}
    assert box.attempt(tries) == dict.fromkeys(tries, "ok") | {"read-only": "EACCES"}
    assert {way: facts(path) for way, path in stored.items()} == before
    kept = {way for way, path in stored.items() if path.samefile(box.path(way))}
    assert kept == {"read-only", "same mode"}
    assert all(facts(box.path(way)) != before[way] for way in (*CHANGES, "protected"))
    assert twin.samefile(box.path("append")) and twin.read_text() == "onetwo"
    assert facts(box.path("sparse")) == before["sparse"]
    assert box.path("sparse").stat().st_blocks <= sparse.stat().st_blocks
    assert box.denials() == [] and not list(box.workspace.rglob(".pinfold*"))


def test_a_file_that_is_open_is_not_swapped_and_no_write_is_lost(box):
    log = box.write("app.log")
    other = link(box, log, box.outside / "b")
    for name in ("inside", "gone"):
        link(box, box.write(box.outside / name, "one"), name)
    tries = {way: code.format("app.log") for way, code in CHANGES.items()}
    tries["inside"] = "reader = open('inside'); open('inside', 'a')"
    tries["gone"] = "reader = open('gone'); os.unlink('gone'); os.fchmod(reader.fileno(), 0o600)"
    if os.geteuid() == 0:
        os.chown(link(box, box.write(box.outside / "theirs", "one", 0o666), "theirs"), 0, 0)
        tries["theirs"] = CHANGES["append"].format("theirs")
    with log.open("ab", buffering=0) as writer:
        writer.write(b"1")
        assert box.attempt(tries) == dict.fromkeys(tries, "EACCES")
        writer.write(b"2")
    assert log.samefile(other) and log.read_text() == "12"
    reasons = {os.path.basename(each["target"]): each["reason"] for each in box.denials()}
    assert "has it open" in reasons["app.log"] and "has it open" in reasons["inside"]
    assert "hard link" in reasons["gone"] and "another user" in reasons.get("theirs", "another user")
    assert box.shell("printf 3 >>app.log; cat app.log").ok() == "123" and other.read_text() == "12"


def test_a_long_search_is_resumed_and_sees_what_the_host_links_or_moves_later(box):
    patch(box, f"{LIMITS}._SLICE_SECONDS = 0.004")
    first = box.write("p", "one")
    for folder in (box.mkdir(f"many/{number}") for number in range(20)):
        filler = box.write(folder / "filler")
        for number in range(100):
            os.link(filler, folder / str(number))
    for number in range(30):
        link(box, box.write(box.outside / str(number)), f"modules/{number}")
    shell = Conversation(box)
    assert shell.run("touch modules/*; chmod -R go-r modules") == (0, "")
    assert {path.stat().st_nlink for path in box.outside.iterdir()} == {1}
    assert {path.stat().st_mode & 0o777 for path in box.outside.iterdir()} == {0o644}
    link(box, first, "many/7/q")
    assert shell.run("echo two >>p; cat many/7/q") == (0, "onetwo\n")
    box.path("many/7/q").rename(box.outside / "q")
    assert shell.run(f"{PYTHON} -c \"open('p', 'w')\"; cat p") == (0, "")
    assert (box.outside / "q").read_text() == "onetwo\n"


@pytest.mark.parametrize("limit", ["_MOST_ENTRIES = 50", "_MOST_SECONDS = 0.001"])
def test_a_search_past_its_bound_refuses_and_other_files_still_change(box, limit):
    patch(box, f"{LIMITS}.{limit}; hard_links._SLICE_SECONDS = 0.001")
    filler, stored = box.write("many/filler"), box.write(box.outside / "stored", "one")
    for number in range(3000):
        os.link(filler, f"{filler}{number}")
    link(box, stored, "linked")
    tries = {name: CHANGES["append"].format(name) for name in ("linked", "plain")}
    assert box.attempt(tries) == {"linked": "EACCES", "plain": "ok"}
    assert stored.samefile(box.path("linked")) and stored.read_text() == "one"
    assert ["too large to search" in it["reason"] for it in box.denials()] == [True]


def test_git_commits_in_a_clone_that_shares_its_objects_with_one_outside(box, need):
    need("git")
    commit = "git add . && git -c user.name=a -c user.email=a@ok.test commit -qm one"
    script = f"git init -q && echo packed >a && {commit} && git gc -q && echo loose >b && {commit}"
    box.native("sh", "-c", f"{script} && git clone -q . ../workspace", cwd=box.outside).ok()
    objects = [path for path in (box.outside / ".git/objects").rglob("*") if path.is_file()]
    before = [facts(path) for path in objects]
    result = box.shell(f"cp a c && cp b d && {commit} && git fsck")
    assert result.returncode == 0 and "blocked" not in result.stderr
    assert [facts(path) for path in objects] == before
    assert {(it["kind"], ".pack: " in it["reason"]) for it in box.denials()} == {("syscall", True)}
