"""What `run` does for srt's flags `-d` and `--control-fd`."""

import os
import select
import threading
from collections.abc import Callable

from egress.rules.hosts import HostPolicy, parse_rule
from pinfold.errors import PinfoldError
from pinfold.loading import load_settings
from pinfold.policy.layers import BASELINE
from pinfold.policy.options import Granted, Options
from pinfold.policy.settings import Settings

LONGEST_LINE = 1 << 20


def debug_text(settings: Settings) -> str:
    from pinfold.cli.commands.policy import lines

    return "\n".join(lines(settings, without=[BASELINE]))


class Updates:
    """Loads the policy with the host lists that last came on a descriptor, if there is one.

    Make it before this process opens anything, or the number could be that of a descriptor of our own.
    """

    def __init__(self, options: Options, cwd: str, descriptor: int | None) -> None:
        self._options, self._cwd, self._descriptor = options, cwd, descriptor
        self._pending = b""
        self._closure = ""
        if descriptor is None:
            return
        if not 2 < descriptor < 1 << 31:
            raise PinfoldError("--control-fd takes a descriptor of 3 or above.")
        try:
            os.read(descriptor, 0)
            os.set_inheritable(descriptor, False)
        except OSError as error:
            raise PinfoldError(f"--control-fd {descriptor}: {error.strerror}. Open it for reading.") from None

    def load(self, granted: Granted = ()) -> Settings:
        settings = load_settings(self._options._replace(granted=granted), os.environ, self._cwd, ask=False)
        return settings._replace(hosts=self._closed()) if self._closure else settings

    def follow(self, apply: Callable[[HostPolicy], None], report: Callable[[str], None]) -> None:
        """Lines that are waiting apply before this returns, and later ones from a thread."""
        if (descriptor := self._descriptor) is None:
            return
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)

        def read_while_ready(patience: int | None) -> bool:
            while poller.poll(patience):
                if not self._read(descriptor, apply, report):
                    return False
            return True

        if read_while_ready(0):
            threading.Thread(target=read_while_ready, args=(None,), name="control-fd", daemon=True).start()

    def _read(
        self, descriptor: int, apply: Callable[[HostPolicy], None], report: Callable[[str], None]
    ) -> bool:
        """False at the end of the input."""
        try:
            data = os.read(descriptor, LONGEST_LINE)
            *lines, self._pending = (self._pending + (data or b"\n")).split(b"\n")
            if len(self._pending) > LONGEST_LINE:
                raise PinfoldError(f"a line is limited to {LONGEST_LINE} bytes")
            for line in filter(bytes.strip, lines):
                if hosts := self._take(line, report):
                    apply(hosts)
        except BlockingIOError:
            return True
        except Exception as error:  # What was not read may have withdrawn a host.
            self._closure = f"--control-fd failed: {error}"
            apply(self._closed())
            report(f"{self._closure}. All hosts were denied from then on.")
            return False
        return bool(data)

    def _take(self, line: bytes, report: Callable[[str], None]) -> HostPolicy | None:
        from pinfold.srt.reading import Unenforceable

        options = self._options._replace(srt_update=line)
        try:
            hosts = load_settings(options, os.environ, self._cwd, ask=False).hosts
        except Unenforceable as error:
            self._closure = str(error)
            report(f"{error} All hosts were denied until the next update.")
            return self._closed()
        except PinfoldError as error:
            self.load()  # If this fails too, the fault is not the line's.
            report(f"an update was ignored, and the earlier lists stayed in force: {error}")
            return None
        self._options, self._closure = options, ""
        return hosts

    def _closed(self) -> HostPolicy:
        return HostPolicy([parse_rule("*:*", "deny", "--control-fd", self._closure)])
