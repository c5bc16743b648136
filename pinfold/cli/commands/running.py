"""`pinfold run`, from reading the policy to the exit summary."""

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from fsguard.wall import WallError
from pinfold import agents, optional
from pinfold.cli.commands import srt_flags
from pinfold.cli.flags import RunFlags
from pinfold.cli.output import complain
from pinfold.errors import EXIT_FAILURE, PinfoldError
from pinfold.loading import load_settings
from pinfold.policy.settings import Settings
from pinfold.run import job, walls
from pinfold.run.start import enclose

if TYPE_CHECKING:
    from fsguard.linux.forking import ForkedGate
    from pinfold.run.services import Services


def adjustment(flags: RunFlags) -> Callable[[Settings], Settings]:
    """What `--learn` does to the policy, at the launch and at each reload."""
    if not flags.learn:
        return lambda settings: settings
    if flags.policy.srt is not None or flags.control_fd is not None:
        raise PinfoldError(
            "--learn proposes changes to a sandbox.toml, so it cannot go with --settings or --control-fd. "
            "`pinfold init --from-srt FILE` converts srt's settings."
        )
    from pinfold import learn

    return learn.widen


def prepare(command: Sequence[str], settings: Settings, flags: RunFlags) -> None:
    for note in () if flags.quiet else (*settings.notes, *agents.preset_notes(command, settings.presets)):
        complain(note)
    for warning in () if flags.quiet else walls.warnings():
        complain(warning)
    if flags.debug:
        complain(srt_flags.debug_text(settings))
    if flags.learn:
        from pinfold import learn

        complain(learn.WARNING)


def tell(text: str) -> None:
    """While the command runs, when the terminal may be raw."""
    with contextlib.suppress(OSError):
        os.write(2, (f"\r\npinfold: {text}\r\n" if os.isatty(2) else f"pinfold: {text}\n").encode())


def run(command: Sequence[str], flags: RunFlags, gate: "ForkedGate | None") -> NoReturn:
    """Loads the policy, runs the command in a sandbox, prints the exit summary, and exits."""
    chosen, cwd, adjust = flags.policy, os.getcwd(), adjustment(flags)
    updates = srt_flags.Updates(chosen, cwd, flags.control_fd)
    settings = adjust(load_settings(chosen, os.environ, cwd))
    prepare(command, settings, flags)
    settings = optional.prepare_undo(settings, flags.snapshot, command[0], os.environ, complain, flags.quiet)
    private = job.private_terminal()
    wait_for_wall = enclose(settings, os.environ, job.terminal_name(private), gate)
    # These load while the gate, on another CPU, sets the wall up.
    from pinfold.run.services import Frontend
    from pinfold.run.supervision import Supervision

    save = optional.answer_saver(chosen, os.environ, cwd)
    frontend = Frontend(lambda granted: adjust(updates.load(granted)), save, optional.export_log, flags.task)
    supervision = Supervision(wait_for_wall(), settings, frontend, os.environ)
    services, supervision.warn = supervision.services, tell
    if os.isatty(2) and not flags.quiet:
        supervision.hint = tell
        supervision.home.notes += supervision.home.withheld()
    for note in () if flags.quiet else supervision.home.notes:
        complain(note)
    gc.freeze()  # Or the first collection would go through all that the launch has made.
    gc.enable()
    running, failure = job.Job(supervision, private), None
    try:
        updates.follow(services.replace_hosts, services.report_problem)
        status = running.run(command)
    except (PinfoldError, WallError) as error:
        status, failure = getattr(error, "status", EXIT_FAILURE), str(error)
    finally:
        supervision.close()
        if private:
            private.close()
    optional.conclude_snapshot(settings, flags.snapshot, os.environ)
    journal = optional.conclude_undo(settings, flags.snapshot, services.log.run)
    # After a hang-up there is nowhere to write, and the status must still be the command's.
    with contextlib.suppress(OSError):
        report(services, settings, failure, flags)
        if not flags.quiet:
            changes = optional.changes_summary(settings, flags.snapshot, os.environ, services, journal)
            for remark in (
                *(supervision.home.withheld() if status else ()),
                *supervision.home.remarks,
                *changes,
            ):
                complain(remark)
        if flags.learn:
            from pinfold import learn

            proposal = learn.proposal(services.log.path, chosen, os.environ, cwd)
            print(proposal, file=sys.stderr, flush=True)
    # A thread may still wait for a name's addresses, and nothing is left to clean up.
    os._exit(status)


def report(services: "Services", launched: Settings, failure: str | None, flags: RunFlags) -> None:
    for problem in filter(None, [failure, *services.problems]):
        complain(problem)
    if services.log.failure or (services.last_denial and not flags.quiet):
        from pinfold.reports.summary import summarise

        config = flags.policy.config and os.path.abspath(flags.policy.config)
        # `pinfold allow` does not edit srt's settings.
        advises, policies = flags.policy.srt is None, (launched, services.settings)
        summary = summarise(services.log, services.settings.routine, advises, config, policies)
        print(summary, end="", file=sys.stderr, flush=True)
