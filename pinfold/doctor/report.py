"""`doctor --json`: a report to attach to a bug.

Nothing is copied and then cleaned. Each text in it is one of pinfold's own, or a system's name or version.
"""

import errno
import os
import platform
import re
import sys
from collections.abc import Iterable, Sequence

import pinfold
from pinfold.doctor.tools import JOBS, JobOutcome
from pinfold.doctor.trial import Finding
from pinfold.log.record import Record
from pinfold.policy.layers import BASELINE
from pinfold.policy.settings import Settings
from pinfold.policy.site import within

VERSION = 1
# A blocked path is shown as the first of these that it lies in.
PLACES = (
    *("~/Library/Application Support", "~/Library/Caches", "~/Library/Keychains", "~/Library/Preferences"),
    *("~/Library", "~/.cache", "~/.config", "~/.local", "~"),
    *("/Applications", "/Library", "/System", "/dev", "/etc", "/nix", "/opt", "/proc", "/run", "/sys"),
    *("/private/etc", "/private/tmp", "/private/var/folders", "/private/var", "/tmp", "/usr", "/var"),
)
_APPLE_SERVICE = re.compile(r"com\.apple\.[A-Za-z.]{1,60}")


def place_of(target: str, home: str) -> str:
    if _APPLE_SERVICE.fullmatch(target):
        return target
    return next((it for it in PLACES if within(target, it.replace("~", home, 1))), "elsewhere")


def errors_in(output: str) -> list[str]:
    """The names of the system's errors that a program's output mentions."""
    return sorted(
        name
        for number, name in errno.errorcode.items()
        if re.search(rf"\b{name}\b", output) or os.strerror(number).lower() in output.lower()
    )


def _blocked(denials: Iterable[Record], home: str) -> list[dict[str, str]]:
    rows = {(it.kind, place_of(it.target, home), it.rule * (it.source == BASELINE)) for it in denials}
    return [dict(zip(("kind", "place", "baseline_rule"), row, strict=True)) for row in sorted(rows)]


def _promises(findings: Sequence[Finding]) -> list[dict[str, object]]:
    return [
        {
            "claim": claim,
            "tried": sum(it.claim == claim for it in findings),
            "failed": [it.title for it in findings if it.claim == claim and not it.passed],
        }
        for claim in dict.fromkeys(it.claim for it in findings)
    ]


def bug_report(
    passed: bool,
    wall: str | None,
    settings: Settings | None,
    findings: Sequence[Finding] | None,
    outcomes: Sequence[JobOutcome] | None,
    home: str,
) -> dict[str, object]:
    """The document that `doctor --json` prints. None stands for what did not load or start."""
    release = re.match(r"[\d.]*", platform.mac_ver()[0] or platform.release())
    return {
        "v": VERSION,
        "passed": passed,
        "pinfold": pinfold.__version__,
        "python": platform.python_version(),
        "system": {"name": sys.platform, "release": release and release[0], "machine": platform.machine()},
        "wall": wall,
        "policy": settings
        and {
            "mode": settings.guard.files.mode,
            "presets": sorted({job.preset for job in JOBS}.intersection(settings.presets)),
            "macos.allow": sorted(settings.macos_allow),
        },
        "promises": findings and _promises(findings),
        "tools": outcomes
        and [
            {
                "program": it.job.program,
                "job": it.job.title,
                "passed": it.passed,
                "status": it.status,
                "errors": errors_in(it.output),
                "blocked": _blocked(it.denials, home),
            }
            for it in outcomes
        ],
    }
