"""A pseudo-terminal, with the test as the person at it."""

import fcntl
import os
import select
import termios

from tests.e2e.harness.box import wait_for


class Terminal:
    """`box.start(..., **terminal.attached)` gives the command this terminal as its controlling one."""

    def __init__(self, user):
        self.master, self.slave = os.openpty()
        if user.uid is not None:
            os.fchown(self.slave, user.uid, user.uid)
        self.shown = b""
        self.attached = {
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
            "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        }

    def screen(self):
        """All that has been shown so far."""
        while select.select([self.master], [], [], 0)[0]:
            self.shown += os.read(self.master, 65536)
        return self.shown.decode(errors="replace")

    def expect(self, text):
        try:
            wait_for(lambda: text in self.screen())
        except AssertionError:
            raise AssertionError(f"{text!r} never appeared in {self.screen()!r}") from None

    def type(self, text):
        os.write(self.master, text.encode())

    def close(self):
        os.close(self.master)
        os.close(self.slave)
