"""Whose a commit is, and that nothing in the git folder can talk the reader into more."""

import os
import stat
import subprocess
import zlib

import pytest

from fsguard.events import Content
from pinfold.held.commits import Ledger
from pinfold.held.confined import ConfinedGit


@pytest.fixture(params=["sha1", "sha256"])
def repository(request, tmp_path, need):
    class Repository:
        folder = tmp_path / "work/.git"

        def git(self, *words):
            command = ["git", "-c", "user.name=A", "-c", "user.email=a@ok.test", *words]
            return subprocess.check_output(command, cwd=self.folder.parent, text=True).strip()

        def commit(self, text):
            (self.folder.parent / "tasks").write_text(text)
            self.git("add", "-A")
            self.git("commit", "-qm", text)
            return self.git("rev-parse", "HEAD")

        def run(self):
            ledger = Ledger({"HOME": str(tmp_path)}, str(self.folder), ConfinedGit(need("git"), bool))
            ledger.begin(is_untouched=True)
            return ledger

        def own(self, ledger, *texts):
            contents = {it: Content(stat.S_IFREG | 0o664, it.encode()) for it in texts}
            return [it for it in texts if ledger.holds(str(self.folder), b"tasks", contents[it])]

    made = Repository()
    made.folder.parent.mkdir()
    made.git("init", "-q", f"--object-format={request.param}")
    return made


def test_commits_count_by_when_they_appeared(repository):
    old = repository.commit("old")
    repository.commit("launch")
    first = repository.run()
    repository.git("branch", "back", old)
    repository.commit("middle"), repository.commit("last")
    first.end()
    repository.git("reset", "-q", "HEAD^")
    repository.commit("between")
    second, third = repository.run(), repository.run()
    second.end()
    repository.commit("meanwhile")
    texts = ("old", "launch", "middle", "last", "between", "meanwhile")
    assert repository.own(repository.run(), *texts) == ["old", "launch", "between"]
    third.end()


def test_forged_objects_and_a_hostile_config_gain_nothing(repository, tmp_path):
    own = repository.commit("own")
    ledger = repository.run()
    evil = repository.commit("evil")
    repository.git("replace", own, evil)
    (repository.folder / "info/grafts").write_text(f"{own} {evil}\n")
    assert repository.own(ledger, "own", "evil") == ["own"]
    with open(repository.folder / "config", "a") as config:
        config.write(
            f'[remote "x"]\npromisor = true\nurl = ext::touch {tmp_path}/ran\n[protocol]\nallow = always\n'
        )
    file, forged = (repository.folder / "objects" / it[:2] / it[2:] for it in (own, evil))
    assert zlib.decompress(forged.read_bytes()).startswith(b"commit")
    os.replace(forged, file)
    assert repository.own(ledger, "evil") == []
    file.unlink()
    assert repository.own(ledger, "own") == [] and not (tmp_path / "ran").exists()
