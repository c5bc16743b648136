"""Starts and ends the processes that copy a run's log to OpenTelemetry collectors."""

import importlib.util
import os
import subprocess
from collections.abc import Mapping, Sequence

from pinfold import interpreter
from pinfold.errors import PinfoldError
from pinfold.log.writer import RunLog

# An exporter bounds its own last attempt. This is for one that a busy machine has not let start yet.
_LONGEST_WAIT_SECONDS = 15
_MODULES = ("opentelemetry.sdk.logs", "opentelemetry.exporter.otlp.proto.http.log_exporter")


def require_sdk() -> None:
    try:
        is_installed = all(map(importlib.util.find_spec, _MODULES))
    except ImportError:
        is_installed = False
    if not is_installed:
        raise PinfoldError(
            "`audit.otlp` needs the OpenTelemetry SDK, which is pinfold's `otel` extra. "
            "Install pinfold again as you did before, with '.[otel]' in place of `.`"
        )


class Exports:
    """A run's exporter processes, one for each collector.

    They read the log's file, so the run never waits for them, and a slow collector loses nothing.
    """

    def __init__(self, urls: Sequence[str], log: RunLog, workspace: str, environ: Mapping[str, str]) -> None:
        if log.failure:
            raise PinfoldError(
                f"`audit.otlp` sends the run's log, and that cannot be written: {log.path}: {log.failure}."
            )
        # A variable must not switch off what a managed policy has asked for.
        kept = {name: value for name, value in environ.items() if name != "OTEL_SDK_DISABLED"}
        self._exporters = {
            url: subprocess.Popen(
                interpreter.command_for("pinfold.reports.otlp", url, log.path, workspace),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=kept,
                cwd="/",
                start_new_session=True,
            )
            for url in urls
        }

    def close(self) -> list[str]:
        """Call it once the log is complete. Gives a problem for each collector that lacks records."""
        for exporter in self._exporters.values():
            assert exporter.stdin
            exporter.stdin.close()
            exporter.stdin = None
        problems = []
        for url, exporter in self._exporters.items():
            try:
                cause = os.fsdecode(exporter.communicate(timeout=_LONGEST_WAIT_SECONDS)[0]).strip()
            except subprocess.TimeoutExpired:
                exporter.kill()
                cause = os.fsdecode(exporter.communicate()[0]).strip()
            if exporter.returncode:
                problems.append(
                    f"the collector at {url} may lack records: {cause or 'it did not take them in time'}. "
                    "`pinfold log --all --json` has them."
                )
        return problems
