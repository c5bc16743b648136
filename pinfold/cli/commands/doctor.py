"""`pinfold doctor`: what this machine can enforce, by real attempts, and what to tighten in the policy."""

import argparse
import contextlib
import io
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence

from fsguard.wall import WallError
from pinfold import places
from pinfold.doctor import advice, experiments, report, review, tools, trial
from pinfold.doctor.scratch import LISTED_HOST, make_scratch
from pinfold.errors import PinfoldError
from pinfold.escape import printable
from pinfold.loading import gather, preview
from pinfold.log.reader import LogReader, Selection
from pinfold.log.retention import log_files
from pinfold.phrases import counted
from pinfold.policy import options, trust
from pinfold.policy.expectations import baseline_pack
from pinfold.policy.load import layers_as_written
from pinfold.policy.settings import Settings
from pinfold.run import walls


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_policy_arguments(parser)
    parser.add_argument("-v", "--verbose", action="store_true", help="list every attempt, not only failures")
    parser.add_argument("--json", action="store_true", help="print a report for a bug, with nothing private")
    parser.epilog = "Exits 1 if a promise cannot be kept on this machine or a tool fails inside, else 0."


def section(title: str, lines: Iterable[str]) -> None:
    if indented := [f"  {printable(part)}" for line in lines for part in line.split("\n")]:
        print(printable(title), *indented, "", sep="\n", flush=True)


def show_wall(settings: Settings) -> str | None:
    try:
        wall = walls.describe(settings)
    except WallError as error:
        section("Wall", [f"FAIL  {error}"])
        return None
    section("Wall", [f"{wall.name}: {wall.why}" if wall.why else wall.name, *wall.notes])
    return wall.name


def trial_lines(findings: Sequence[trial.Finding], verbose: bool) -> Iterator[str]:
    for claim in sorted({finding.claim for finding in findings}, key=lambda it: (it[1] != ".", it)):
        group = [finding for finding in findings if finding.claim == claim]
        passed = sum(finding.passed for finding in group)
        mark = "ok" if passed == len(group) else "note" if claim == experiments.GUARDRAILS else "FAIL"
        yield f"{mark:<6}{claim} ({passed} of {len(group)})"
        for each in group:
            if verbose or not each.passed:
                yield f"{'':9}{each.title}{each.alias and f', as {each.alias}'}: {each.outcome}"


def show_trial(settings: Settings | None, verbose: bool) -> tuple[str | None, list[trial.Finding] | None]:
    """Runs the trial in a scratch sandbox and prints it. Gives the wall's name and the findings, if any."""
    with make_scratch(os.environ) as scratch:
        planned = experiments.prepare(scratch, baseline_pack())
        # The managed policy governs the scratch sandbox too, and may rule out its one allowed host.
        own = preview(options.Options(config=str(scratch.policy)), scratch.environ, str(scratch.workspace))
        barred = [
            each
            for each in planned
            if each.allowed
            and each.action[0] == "tunnel"
            and own.hosts.decide(LISTED_HOST, int(each.action[2])).action != "allow"
        ]
        wall = show_wall(settings or own)
        sandbox = trial.sandbox_command(scratch, settings.accepted_losses if settings else ())
        try:
            findings = trial.run_trial(scratch, sandbox, [each for each in planned if each not in barred])
        except trial.NoSandboxError as error:
            section("A scratch sandbox", [f"FAIL  It did not start: {error}"])
            return wall, None
    untried = [f"note  Not tried, as the managed policy denies it: {each.title}" for each in barred]
    section("A scratch sandbox", [*trial_lines(findings, verbose), *untried])
    return wall, findings


def tool_lines(outcome: tools.JobOutcome) -> Iterator[str]:
    job = outcome.job
    yield f"{'ok' if outcome.passed else 'FAIL':<6}{job.program} {job.title}"
    if not outcome.passed:
        ending = "did not end in time" if outcome.status is None else f"ended with status {outcome.status}"
        blocks = dict.fromkeys(f"blocked {it.kind} {it.target}: {it.rule}" for it in outcome.denials)
        details = [f"`{job.script}` {ending}", *outcome.output.splitlines()[-5:], *list(blocks)[-5:]]
        yield from (f"{'':9}{line}" for line in details)


def show_tools(settings: Settings, chosen: options.Options) -> list[tools.JobOutcome] | None:
    """Gives None if their sandbox did not start."""
    title, sources = "Your tools, under your policy and offline", gather(chosen, os.environ, os.getcwd())
    if trust.untrusted_changes(sources):
        section(title, ["note  Not tried, as the policy needs `pinfold trust` first."])
        return []
    jobs = tools.jobs_for(settings.presets, settings.environment.get("PATH", os.defpath))
    try:
        outcomes = tools.try_tools(sources, jobs, os.environ) if jobs else []
    except (PinfoldError, WallError) as error:
        section(title, [f"FAIL  Their sandbox did not start: {error}"])
        return None
    section(title, (line for outcome in outcomes for line in tool_lines(outcome)))
    return outcomes


def remark_lines(remarks: Iterable[review.Remark], workspace: str) -> Iterator[str]:
    for rule, source, text in dict.fromkeys(remarks):
        yield f"{rule}{source and f' ({source.removeprefix(workspace + os.sep)})'}: {text}"


def show_policy(settings: Settings, chosen: options.Options) -> None:
    sources, workspace = gather(chosen, os.environ, os.getcwd()), settings.workspace
    broad = review.broad(settings, layers_as_written(sources), sources.site.home)
    section(f"The policy in {workspace}", settings.notes)
    section("Broad rules", list(remark_lines(broad, workspace)) or ["None."])
    if logs := log_files(places.log_folder(os.environ, workspace)):
        records = (record for record, _ in LogReader(Selection(allowed=True)).read(logs))
        unused = list(remark_lines(review.unused(settings, records), workspace))
        section(f"Rules unused in {counted(len(logs), 'logged run')}", unused or ["None."])
    else:
        section("Unused rules", ["No run is logged here yet."])


def examine(arguments: argparse.Namespace) -> dict[str, object]:
    """Prints all for a person, and gives the report for a bug."""
    chosen, settings = options.from_arguments(arguments), None
    try:
        settings = preview(chosen, os.environ, os.getcwd())
    except PinfoldError as error:
        section("The policy does not load, so only the machine is checked", [str(error)])
    wall, findings = show_trial(settings, arguments.verbose)
    outcomes = show_tools(settings, chosen) if settings and wall else []
    if settings:
        show_policy(settings, chosen)
    agents = advice.on_agents(settings.presets if settings else (), shutil.which)
    python = advice.on_python(
        sys.version_info[:2], bool(settings and (settings.proxy.inspects or settings.proxy.agents.providers))
    )
    section("Advice", [*advice.on_gate(), *agents, *python])
    kept = bool(wall and findings and all(it.passed or it.claim == experiments.GUARDRAILS for it in findings))
    print("Every promise was kept." if kept else "A promise cannot be kept here: see FAIL above.")
    if not (working := outcomes is not None and all(it.passed for it in outcomes)):
        print(
            "A tool of yours fails inside: see FAIL above. `pinfold doctor --json` gives a report for a bug."
        )
    home = os.path.realpath(os.environ.get("HOME", "/"))
    return report.bug_report(kept and working, wall, settings, findings, outcomes, home)


def main(arguments: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(io.StringIO() if arguments.json else sys.stdout):
        found = examine(arguments)
    if arguments.json:
        print(json.dumps(found, indent=2))
    return 0 if found["passed"] else 1
