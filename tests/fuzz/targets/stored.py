"""What is read back from a disk, where a crash may have damaged it or a sandbox written it."""

import contextlib
import functools
import itertools
import os
import re
import struct
import tempfile
from collections import Counter
from pathlib import Path

from fsguard import journal
from fsguard.linux import mount_table
from pinfold.errors import PinfoldError
from pinfold.held import index, objects, refs, reftable
from pinfold.home.agents import wal
from pinfold.log.groups import Groups, program_name
from pinfold.log.reader import LogReader, Selection
from pinfold.reports.listing import listing
from pinfold.reports.table import table
from tests.fuzz.targets import seeds
from tests.pinfold.home.agents.test_wal import restated

NAME = b"1" * 40
LINE = (
    b'{"v":1,"time":"2030-01-31T09:00:04.120Z","target":"/a/b","count":2,"run":"a","task":null,"kind":"exec",'
    b'"port":null,"route":null,"operation":"open","arguments":["a"],"decision":"deny","rule":"a","source":"/b",'
    b'"reason":"","cause":"rule","final":false,"answer":null,'
    b'"process":[{"pid":1,"program":"/c","arguments":["c"],"signer":""}]}'
)


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory(prefix="pinfold-fuzz-")


def stored(name, data):
    (path := Path(scratch().name, name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return str(path)


@seeds(LINE, LINE.replace(b'"answer":null', b'"answer":{"choice":"deny","waited":1}'))
def log_records(data):
    """A line is shown as plain text or is counted as damaged, and takes no count from the lines around it."""
    path = stored("run.jsonl", b"\n".join([data, LINE, data, LINE, b""]))
    counts = []
    with contextlib.suppress(PinfoldError):
        plain = [record for record, _ in LogReader(Selection(allowed=True)).read([path])]
        for records in (plain, LogReader(Selection(allowed=True)).read_merged([path])):
            groups, _ = Groups(10), counts.append(Counter())
            for record in records:
                groups.add(record)
                counts[-1][record.category, record.target, program_name(record)] += record.repeats
            lines = [*listing(groups), *table(groups, "/a", "/b", lambda text, _: text, 80)]
            assert all(line.replace("\n", "").isprintable() for line in lines)
        assert counts[0] == counts[1] if len(plain) == 4 else counts[0] <= counts[1]


@seeds(b"was 33188 1 2 3 4 5 6 7 1 4 2 /a b..", b"new 0 0 0 0 0 0 0 0 0 2 0 /a")
def journal_records(data):
    """Any path reads back, and a record that is cut short or damaged is left out."""
    line = data.replace(b"\0", b"")
    record = journal.JournalRecord(journal.WAS, line[::2], line[1::2], *range(9))
    with journal.closing(os.open(scratch().name, os.O_RDONLY)) as folder:
        writer = journal.Writer(folder, b"a heading")
        with journal.closing(writer.log):
            writer.write(record)
    _, written = Path(scratch().name, journal.LOG).read_bytes().split(b"\0")
    assert list(journal.records_in([written, written[: sum(data) % len(written)]])) == [record]
    assert list(journal.records_in([line, written]))[-1] == record


ENTRY = bytes(40) + NAME[:20] + b"\0\3"
INDEX = b"DIRC\0\0\0\2\0\0\0\1" + ENTRY + b"a/b" + bytes(7)
BITMAP = b"\0\0\0\1\0\0\0\2" + (1 << 33).to_bytes(8) + (1).to_bytes(8) + bytes(4)


@seeds(
    INDEX + b"TREE\0\0\0\x19" + b"\0" + b"1 0\n" + NAME,
    INDEX + b"link\0\0\0\x4c" + NAME[:20] + BITMAP * 2 + NAME[:20],
    b"DIRC\0\0\0\4\0\0\0\2" + ENTRY + b"\0a/b\0" + ENTRY + b"\1c\0",
)
def git_index(data):
    """A small file cannot stand for many entries."""
    with contextlib.suppress(*index.DAMAGE):
        assert len(index.staged(data, 20, lambda name: INDEX)) <= len(data)


@seeds((Path(__file__).parents[2] / "pinfold/held/sample.ref").read_bytes())
def git_reftable(data):
    with contextlib.suppress(ValueError):
        for _, name in reftable.records({"tables.list": b"a", "a": data}.get):
            assert re.fullmatch("[0-9a-f]{0,64}", name)


class OneObject(objects.Objects):
    """Gives the same content for every name, as git never would, so that only its bound ends a walk."""

    def __init__(self, kind, data):
        super().__init__(None, "", "", None)
        self.read = lambda name: (kind, data)


@seeds(
    b"tree %s\nparent %s\ncommitter a <b> 1 +0000\n\nc" % (NAME, NAME),
    b"object %s\ntype tag\n" % NAME,
    b"40000 a\0%s100644 b\0%s" % (NAME[:20], NAME[:20]),
)
def git_object(data):
    """Names go to `git cat-file` as lines, so they must be hexadecimal."""
    assert OneObject(b"tag", data).commit(NAME.decode()) is None
    commit, tree = OneObject(b"commit", data).commit(NAME.decode()), OneObject(b"tree", data)
    found = [
        *((commit.tree, *commit.parents) if commit else ()),
        *(it.name for _, it in tree.listing("1" * 40)),
    ]
    assert all(re.fullmatch("[0-9a-f]+", it) for it in found)
    tree.entry(NAME.decode(), b"a/a/b")


@seeds(b"%s refs/remotes/a/b\n^%s\n" % (NAME, NAME), b"ref: refs/heads/a\n", b"%s %s a\n" % (NAME, NAME))
def git_refs(data):
    """A loose ref that git would take for a commit is never missed."""
    for name in ("packed-refs", "logs/refs/stash", "refs/heads/a"):
        stored(f"git/{name}", data)
    with contextlib.suppress(ValueError):
        found = refs.tips(f"{scratch().name}/git")
        assert all(re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", it) for it in found)
        assert not re.match(rb"(?i)[0-9a-f]{40}(\s|\0|\Z)", data) or data[:40].decode().lower() in found


WAL_HEAD = struct.pack(">4L16x", 0x377F0682, 3007000, 512, 0)


def wal_frame(number, count, byte):
    return struct.pack(">2L16x", number, count) + bytes([byte]) * 512


@seeds(b"\1\0a\3\3b\1\1c\2\2d\1\0e", restated(WAL_HEAD + wal_frame(2, 2, 1)))
def write_ahead_log(data):
    """As a log, it keeps to the bound. As frames of three bytes, each page is the last that was committed."""
    with contextlib.suppress(ValueError):
        wal.apply(data, image := bytearray(512), 1 << 16)
        assert len(image) <= 1 << 16
    frames = list(zip(data[:60:3], data[1::3], data[2::3], strict=False))
    wal.apply(
        restated(WAL_HEAD + b"".join(wal_frame(*it) for it in frames)), image := bytearray(512), 1 << 20
    )
    pages, expected = {}, bytes(512)
    for number, count, byte in itertools.takewhile(lambda it: it[0], frames):
        pages[number - 1] = byte
        expected = b"".join(bytes([pages.get(it, 0)]) * 512 for it in range(count)) or expected
    assert image == expected


@seeds(b"a b\\040\n - c")
def mount_point(data):
    """Any path reads back from the table, spelt as the kernel spells it."""
    path = b"/a" + re.sub(rb"[/\0]+", b"/", data) + b"b"
    spelt = re.sub(rb"[ \t\n\\]", lambda it: b"\\%03o" % it[0][0], path)
    (entry,) = mount_table.parse(b"2 1 0:1 %s %s rw shared:1 - ext4 %s rw\n" % (spelt, spelt, spelt))
    assert (entry.root, entry.point, entry.type) == (path, path, b"ext4")
