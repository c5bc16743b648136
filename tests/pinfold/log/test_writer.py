import errno
import os
import threading
import time
from pathlib import Path

import pytest

from fsguard.events import ProcessInfo
from pinfold.log import reader, retention, writer
from pinfold.log.groups import OVERFLOW
from pinfold.log.reader import LogReader, Selection
from pinfold.log.record import Answer
from pinfold.reports.summary import summarise
from tests.pinfold.log.samples import Scratch, allowed, blocked, eventually, lines_of


@pytest.fixture
def scratch(tmp_path):
    return Scratch(tmp_path)


def read_all(log):
    return [record for record, _ in LogReader(Selection(allowed=True)).read([log.path])]


def test_a_record_comes_back_whole_from_a_private_file(scratch):
    record = blocked(
        "/a\n\udcff\x1b", "exec", arguments=("a", "é"), answer=Answer("timeout", 2.5), final=True
    )
    log = scratch.log(record, task="call-1")
    (read,) = read_all(log)
    assert read._replace(time="") == record._replace(run=log.run, task="call-1")
    assert Path(log.path).read_text()[:-1].isprintable()
    assert os.stat(log.path).st_mode & 0o777 == 0o600


def test_repeats_are_counted_and_show_before_the_run_ends(scratch):
    log = scratch.open_log()
    for _ in range(1000):
        log.write(blocked())
    eventually(lambda: sum(record.repeats for record in read_all(log)) == 1000)
    log.write(blocked())
    log.close()
    assert sum(record.repeats for record in read_all(log)) == 1001
    assert len(lines_of(log.path)) < 10


def test_threads_lose_nothing(scratch):
    log = scratch.open_log()
    records = [allowed(f"/w/{number}", "write") for number in range(writer.MOST_REMEMBERED + 500)]
    threads = [threading.Thread(target=lambda: list(map(log.write, records))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    log.close()
    assert sum(line["count"] for line in lines_of(log.path)) == 4 * len(records)


def test_a_flood_is_bounded_and_counted_and_crowds_out_no_other_kind(scratch, monkeypatch):
    monkeypatch.setattr(writer, "ROOM", {"allow": 5000, "deny": 5000})
    monkeypatch.setattr(writer, "MOST_LATE", 3)
    flood = [make(f"/w/{number}", "write") for number in range(2000) for make in (allowed, blocked)]
    grave = blocked("/w/.bashrc", "write", cause="rule")
    log = scratch.log(*flood[:2000], grave, *flood[2000:], blocked("no.test"), allowed("ok.test"))
    lines = lines_of(log.path)
    assert os.path.getsize(log.path) < 20_000
    assert {"no.test", "ok.test", OVERFLOW} <= {line["target"] for line in lines}
    assert sum(line["count"] for line in lines) == 4003
    denials = lines_of(retention.denials_file(log.path))
    assert denials == [line for line in lines if line["decision"] == "deny"]
    assert {"/w/.bashrc", "/w/1999"} <= {line["target"] for line in denials}
    assert "reached its size" in summarise(log)


def test_a_full_disk_is_reported_and_later_lines_are_readable(scratch, monkeypatch):
    log, room, write = scratch.open_log(), [30], os.write

    def fill_up(descriptor, data):
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[: room.pop()])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", fill_up)
        kept = [log.write(blocked("lost.test")), log.write(blocked("lost.test"))]
    assert kept == [False, False]
    assert log.write(blocked("kept.test"))
    log.close()
    assert [record.target for record in read_all(log)] == ["kept.test"]
    assert "lacks 2 records" in summarise(log) and "No space left" in summarise(log)
    assert "pinfold allow lost.test" in summarise(log)


def test_a_log_that_cannot_be_made_is_reported(scratch):
    Path(scratch.environ["HOME"]).write_text("not a folder")
    log = scratch.open_log()
    assert not log.write(allowed())
    log.close()
    assert "lacks 1 record" in summarise(log)


def test_a_killed_writer_leaves_a_readable_log(scratch):
    program = """
import itertools, os
from pinfold.log.writer import RunLog
from tests.pinfold.log.samples import blocked
log = RunLog(os.environ, os.getcwd())
for number in itertools.count():
    log.write(blocked(f"h{number}.test"))
    if number == 100:
        print(log.path, flush=True)
"""
    with scratch.start("-c", program) as process:
        path = process.stdout.readline().strip()
        assert retention.is_under_way(path)
        process.kill()
    with open(path, "a") as file:
        file.write('{"v":1,"time":"20')
    assert not retention.is_under_way(path)
    assert len(list(LogReader(Selection()).read([path]))) > 100


def test_only_a_full_log_is_searched_for_allowed_lines(scratch, monkeypatch):
    log, searched = scratch.log(allowed(), blocked()), []
    monkeypatch.setattr(reader, "is_allowed_line", searched.append)

    def denied():
        return [it.target for it in LogReader(Selection()).read_merged([log.path])]

    assert denied() == ["no.test"] and not searched
    os.unlink(retention.denials_file(log.path))
    assert denied() == ["no.test"] and len(searched) == 2


def test_the_mirror_gets_only_denials(scratch, tmp_path):
    with open(tmp_path / "mirror", "w") as mirror:
        scratch.log(allowed(), blocked(), mirror=mirror.fileno())
    assert [line["target"] for line in lines_of(tmp_path / "mirror")] == ["no.test"]


def test_a_given_secret_is_in_no_field_and_no_summary(scratch):
    secret = "Dummy-Value-1234"
    chain = (ProcessInfo(1, f"/bin/{secret}", ("x", "y" * 985 + secret)),)
    records = (
        blocked(f"{secret.lower()}.no.test", process=chain, reason=secret, task=secret),
        blocked("/bin/x", "exec", arguments=("x", secret)),
    )
    log = scratch.log(*records, secrets=[secret, ""])
    assert len(lines_of(log.path)) == 2
    assert "dummy" not in (Path(log.path).read_text() + summarise(log)).lower()


def test_old_logs_go_but_not_that_of_a_run_under_way(scratch, monkeypatch):
    live = scratch.open_log()
    ended = [scratch.log(allowed()).path for _ in range(4)]
    folder = os.path.dirname(live.path)
    monkeypatch.setattr(retention, "MOST_RUNS", 2)
    retention.prune(folder, time.time())
    assert retention.log_files(folder) == [live.path, *ended[2:]]
    monkeypatch.setattr(retention, "MOST_BYTES", os.path.getsize(ended[3]))
    retention.prune(folder, time.time())
    assert retention.log_files(folder) == [live.path, ended[3]]
    retention.prune(folder, time.time() + retention.LONGEST_AGE + 60)
    assert retention.log_files(folder) == [live.path]
    live.close()


def test_a_denial_outlives_any_amount_of_allowed_work_but_not_its_own_bounds(scratch, monkeypatch):
    monkeypatch.setattr(retention, "MOST_BYTES", 500_000)
    monkeypatch.setattr(retention, "MOST_RUNS", 5)
    first = scratch.log(blocked(), allowed())
    folder = Path(first.path).parent

    def denied():
        retention.prune(str(folder), time.time())
        return [record.target for record, _ in LogReader(Selection()).read(retention.log_files(folder))]

    for _ in range(8):
        log = scratch.open_log()
        log.write_each(allowed(kind="write"), [f"/w/{number}" for number in range(400)])
        log.close()
    assert denied() == ["no.test"] and not os.path.exists(first.path)
    assert sum(path.stat().st_size for path in folder.iterdir()) < 501_000
    monkeypatch.setattr(retention, "MOST_DENIAL_BYTES", 600)
    scratch.log(blocked("new.test"))
    assert denied() == ["new.test"]
    retention.prune(str(folder), time.time() + retention.LONGEST_AGE + 60)
    assert os.listdir(folder) == [retention.WORKSPACE_FILE]


def test_what_a_run_imports_stays_light(scratch):
    program = """
import sys
before = set(sys.modules)
import pinfold.run.control, pinfold.reports.summary, pinfold.run.terminal.private
print(*set(sys.modules) - before)
"""
    with scratch.start("-S", "-c", program) as process:
        imported = set(process.stdout.read().split())
    assert "pinfold.run.approval.broker" in imported
    assert not imported & {"asyncio", "dataclasses", "datetime", "pathlib", "rich", "subprocess"}
