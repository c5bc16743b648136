"""Each row runs its contenders in turn, round after round, and reports their medians."""

import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from bench import contenders, scale
from bench.contenders import ADDRESS, PORT, Contender
from bench.inputs import BULK_BYTES, WHEELS

TUNNELS = 300
USUAL = ("native", "pinfold", "srt", "no namespaces")


class Row(NamedTuple):
    """`measure` gives a figure in `unit`. The first contender is the one that the others are divided by."""

    name: str
    unit: str
    contenders: tuple[str, ...]
    rounds: int
    measure: Callable[[Contender], float]


def start_up(box: Contender) -> float:
    return box.launch("true") * 1000


def bulk(box: Contender) -> float:
    curl = ("curl", "--proxytunnel", "-fso", os.devnull, f"http://{ADDRESS}:{PORT}/bulk")
    return BULK_BYTES / 1e6 / box.work("command", *curl)


def new_tunnel(by_proxy: bool) -> Callable[[Contender], float]:
    def measure(box: Contender) -> float:
        proxied = "srt" in box.prefix or (by_proxy and bool(box.prefix))
        return box.work("tunnels", ADDRESS, PORT, proxied, TUNNELS) / TUNNELS * 1000

    return measure


def memory(box: Contender) -> float:
    box.close()
    box.work("tunnels", ADDRESS, PORT, True, 10)
    time.sleep(1)
    return box.megabytes()


def timed(*command: str, output: str = "", start: str = "") -> Callable[[Contender], float]:
    """`output` is removed first, and made a copy of `start` if that is given. Neither step is timed."""

    def measure(box: Contender) -> float:
        if output:
            shutil.rmtree(box.workspace / output, ignore_errors=True)
            if start:
                ignored = shutil.ignore_patterns("node_modules")
                shutil.copytree(box.workspace / start, box.workspace / output, ignore=ignored)
            else:
                (box.workspace / output).mkdir()
            os.sync()
        return box.work("command", *command) * 1000

    return measure


SEARCH = timed("rg", "--count", "the|hold", "tree")
PIP = (
    "python",
    "-m",
    "pip",
    "install",
    "--quiet",
    "--no-index",
    "--find-links",
    "wheels",
    "--ignore-installed",
    "--no-warn-script-location",
    "--prefix",
    "out",
)
NPM = ("npm", "ci", "--silent", "--offline", "--no-audit", "--cache", "npm-cache", "--prefix", "out")
ROWS = (
    Row("`run -- true`", "ms", ("srt", "pinfold", "no namespaces"), 41, start_up),
    Row("one bulk tunnel", "MB/s", USUAL, 15, bulk),
    Row("a new tunnel, by proxy", "ms", ("srt", "native", "pinfold", "no namespaces"), 7, new_tunnel(True)),
    Row("a new tunnel, direct", "ms", ("srt", "native", "pinfold", "no namespaces"), 7, new_tunnel(False)),
    Row("memory, idle", "MB", ("srt", "pinfold"), 3, memory),
    Row("search 8,000 files", "ms", (*USUAL, "**/.env hidden", "reads logged"), 21, SEARCH),
    Row("unpack 8,000 files", "ms", USUAL, 7, timed("tar", "-xof", "tree.tar", "-C", "out", output="out")),
    Row("pip install", "ms", USUAL, 5, timed(*PIP, *WHEELS, output="out")),
    Row("npm install", "ms", USUAL, 5, timed(*NPM, output="out", start="npm")),
    Row(
        "git clone",
        "ms",
        USUAL,
        5,
        timed("git", "clone", "-q", "--no-local", "origin.git", "out", output="out"),
    ),
    Row("parallel C build", "ms", USUAL, 5, timed("make", "-sj4", "-C", "out", output="out", start="c")),
)


def report(row: Row, boxes: dict[str, Contender]) -> str:
    figures: dict[str, list[float]] = {name: [] for name in row.contenders}
    for turn in range(row.rounds + 1):
        # The order rotates, since one contender's writes can slow the next.
        for name in (*row.contenders[turn % len(figures) :], *row.contenders[: turn % len(figures)]):
            figures[name].append(row.measure(boxes[name]))
    for name in figures:
        boxes[name].close()
    medians = {name: statistics.median(values[1:]) for name, values in figures.items()}
    base = medians[row.contenders[0]]
    lines = (
        f"    {name:<15}{value:9.2f} {row.unit:<5}{value / base:6.2f} x"
        f"   ({min(figures[name][1:]):.2f} to {max(figures[name][1:]):.2f})"
        for name, value in medians.items()
    )
    return "\n".join([row.name, *lines])


def main(root: Path, words: list[str]) -> None:
    def wanted(name: str) -> bool:
        return not words or any(word in name for word in words)

    # Else the checkout would be the workspace.
    (root / "workspace/sandbox.toml").touch()
    boxes = {
        "native": contenders.native(root),
        "srt": contenders.srt(root),
        "pinfold": contenders.pinfold(root, "default"),
        "no namespaces": contenders.pinfold(root, "default", contenders.WITHOUT_NAMESPACES),
        "**/.env hidden": contenders.pinfold(root, "hidden", filesystem={"deny_read": ["**/.env"]}),
        "reads logged": contenders.pinfold(root, "logged", audit={"reads": True}),
    }
    with contenders.nginx(root):
        for row in ROWS:
            if wanted(row.name):
                print(report(row, boxes), flush=True)
        for line in scale.lines(root, wanted):
            print(line, flush=True)


main(Path(sys.argv[1]), sys.argv[2:])
