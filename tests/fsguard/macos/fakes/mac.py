"""A folder of fakes of the parts of macOS that pinfold uses."""

import subprocess
import sys
from pathlib import Path

import pytest

from fsguard.macos.endpoint_security.freezing import edition
from fsguard.macos.system import System
from tests.fsguard.macos.fakes import kernel

HERE = Path(__file__).parent
CHECKOUT = HERE.parents[3]
ROOTS = "/etc/ssl/certs/ca-certificates.crt"
BLOCKS = ["-Wl,--no-as-needed", "-lBlocksRuntime"]


def compile_library(compiler, name, output, *options):
    command = [compiler, "-shared", "-fPIC", "-Wall", "-o", output, HERE / name, *options, *BLOCKS]
    result = subprocess.run(command, capture_output=True, text=True)
    if "Block.h" in result.stderr or "-lBlocksRuntime" in result.stderr:
        pytest.skip("libblocksruntime-dev is not installed")
    assert result.returncode == 0, result.stderr


class Mac:
    """`state` holds what one test sets up or leaves. `reset` empties it."""

    def __init__(self, folder, compiler):
        self.folder, self.state, self.compiler = folder, folder / "state", compiler
        for each in (folder, self.state, folder / "tmp"):
            each.mkdir(exist_ok=True)
            each.chmod(0o777)
        names = ("sandbox-exec", "log", "system.so", "endpoint_security.so", "state/gate", "tmp")
        self.system = System(*(str(folder / name) for name in names), roots=ROOTS)
        compile_library(compiler, "system.c", self.system.library)
        self.compile_endpoint_security(self.system.endpoint_security)
        for path, module in ((self.system.sandbox_exec, "sandbox_exec"), (self.system.log, "log")):
            self.script(path, f"from tests.fsguard.macos.fakes.{module} import main", f"main('{self.state}')")

    def compile_endpoint_security(self, output, *options):
        options = [f'-DFOLDER="{self.state}"', self.system.library, *options]
        compile_library(self.compiler, "endpoint_security.c", output, *options)

    def script(self, path, *lines):
        start = [f"#!{sys.executable} -P", "import sys", f"sys.path.insert(0, {str(CHECKOUT)!r})"]
        Path(path).write_text("\n".join([*start, *lines, ""]))
        Path(path).chmod(0o755)
        return path

    def reset(self):
        for path in self.state.iterdir():
            path.unlink()
        self.set("system.log")
        self.set("compiled")
        return self

    def set(self, name, text=""):
        (self.state / name).write_text(text)
        (self.state / name).chmod(0o666)

    def install_gate(self, built_from=None, **changes):
        """The real gate, in an ordinary Python."""
        imports = (
            "from fsguard.macos.system import System",
            "from fsguard.macos.endpoint_security.loop import main",
        )
        call = f"main({self.system._replace(**changes)!r}, {built_from or edition()!r})"
        self.script(self.system.gate, *imports, call)

    def pinfold(self, *changes):
        """A program that takes this folder for the Mac that it runs on, and cannot import the Linux wall."""
        return self.script(self.folder / "pinfold", *self.disguise(), *changes, "sys.exit(cli.main())")

    def enforcing(self):
        """As `pinfold`, on a Mac that holds programs to the profile, and where undo works from snapshots."""
        if why := kernel.missing():
            pytest.skip(why)
        self.reset().set("enforcing")
        return self.pinfold(
            "from pinfold import optional",
            "from pinfold.policy.compile import home",
            "optional.sys = home.sys = relay.sys",
            "from pinfold.undo import store",
            "store.LIBRARY = seatbelt.SYSTEM.library",
            "home.OWN_NAMES = ('Library',)",
            "if sys.argv[1:2] == ['doctor']:",
            "    from pinfold.doctor import advice, experiments, trial",
            "    advice.sys = experiments.sys = trial.sys = home.sys",
            "    again = f'import runpy; runpy.run_path({__file__!r})'",
            "    trial.LAUNCHER = trial.LAUNCHER.replace('from pinfold.cli.main import main', again)",
        )

    def disguise(self):
        return (
            "sys.modules['fsguard.linux'] = None",
            "from fsguard.macos.system import System",
            "from pinfold.cli import main as cli",
            "from pinfold.policy.compile import filesystem",
            "from pinfold.run import seatbelt, walls",
            "from pinfold.run.terminal import private, relay",
            "from types import SimpleNamespace",
            "private.sys = relay.sys = SimpleNamespace(**vars(sys) | {'platform': 'darwin'})",
            f"seatbelt.SYSTEM, filesystem.PRIVATE, walls._platform = {self.system!r}, (), lambda: 'darwin'",
            "from fsguard.macos import confinement",
            "from pinfold.held import confined",
            "confinement.SYSTEM, confined.sys = seatbelt.SYSTEM, relay.sys",
        )
