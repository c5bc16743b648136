"""Every test process lives in a network namespace with no route out, a scratch HOME and no secrets."""

import contextlib
import gc
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from tests.e2e.harness import machines, namespaces
from tests.e2e.harness.zygote import Zygote

KEPT_VARIABLES = ("PATH", "CI", "TERM", "RUSTUP_HOME", "PYTHONDONTWRITEBYTECODE")
MARKERS = (
    "promise(number): shows that promise of the security model",
    "linux: is about the Linux kernel, and skips elsewhere",
    "once: is slow, or the same on every wall, and is not replayed on the other machines",
    "machines(*names): runs on the first of these (e2e/harness/machines.py), and is replayed on the rest",
    "heavy: makes a load, installs something or imitates a Mac, and so is left to the replay",
    "unforked: is about how pinfold's process starts, so none is forked from e2e/harness/zygote.py",
    "waits: sleeps for long, and so starts first, while other tests can keep the cores busy",
)
SCRATCH = pytest.StashKey[Path]()


def needed_paths(config):
    """What a test's unprivileged user has to reach: the checkout, this Python and the programs on PATH."""
    rustup = os.environ.setdefault("RUSTUP_HOME", os.path.expanduser("~/.rustup"))
    paths = [config.rootpath, sys.prefix, sys.base_prefix, rustup, *os.get_exec_path()]
    return {form for path in map(Path, paths) for form in (path.absolute(), path.resolve())}


def isolate_on_linux(config, scratch):
    namespaces.leave_the_network()
    namespaces.make_mounts_private()
    namespaces.resolve_on_loopback(scratch)
    shown = namespaces.show_outside_temp(scratch)
    if os.geteuid() == 0:
        namespaces.add_tester(scratch)
        namespaces.open_the_way_to({shown, *needed_paths(config)})
    else:
        namespaces.set_capabilities([])  # They would make permission tests meaningless.
    return shown


def clear_environment(home):
    for name in list(os.environ):
        if name not in KEPT_VARIABLES and not name.startswith(("PYTEST_", "PINFOLD_TEST_")):
            del os.environ[name]
    os.environ.update(HOME=home, LANG="C.UTF-8")


def restore_signals():
    """A shell's `&` and `nohup` start a program with these ignored, and its children would inherit that."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def temporary_folder(config, parent, name):
    folder = tempfile.mkdtemp(prefix=f"pinfold-{name}-", dir=parent)
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    return folder


def isolate_in_container(config):
    """A container refuses namespaces. The emulated machine around it is the isolation, and is checked."""
    namespaces.require_no_network_device()
    os.umask(0o022)
    config.stash[SCRATCH] = Path(temporary_folder(config, "/srv", "scratch"))
    config.stash[SCRATCH].chmod(0o755)
    clear_environment(temporary_folder(config, "/tmp", "home"))


def isolate(config):
    if machines.in_emulated_container():
        return isolate_in_container(config)
    on_linux, is_worker = sys.platform == "linux", hasattr(config, "workerinput")
    if on_linux and os.geteuid() != 0 and not is_worker:
        namespaces.gain_capabilities()
    if config.getoption("numprocesses", None) and not is_worker:
        return  # This process only hands tests to workers, and each of them isolates itself.
    os.umask(0o022)
    parent = "/tmp" if on_linux else "/Users/Shared"
    scratch = Path(temporary_folder(config, parent, "scratch"))
    scratch.chmod(0o755)
    config.stash[SCRATCH] = isolate_on_linux(config, scratch) if on_linux else scratch
    clear_environment(temporary_folder(config, parent, "home"))


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    restore_signals()
    try:
        isolate(config)
    except OSError as error:
        pytest.exit(f"the tests need namespaces of their own: {error}")


def pytest_addoption(parser):
    parser.addoption("--promise", type=int, metavar="N", help="run only the tests of this promise")
    parser.addoption(
        "--machine", action="append", metavar="NAME", help="play this machine, as `docker`, or `all` of them"
    )
    parser.addoption("--replay", action="store_true", help="play the machines that a default run leaves out")
    parser.addoption("--unforked", action="store_true", help="start each pinfold under test in a new Python")


def is_wanted(config, item):
    promise = config.getoption("promise")
    if promise and not any(promise in marker.args for marker in item.iter_markers("promise")):
        return False
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "machine" not in parameters:
        is_heavy = bool(item.get_closest_marker("heavy"))
        return is_heavy if config.getoption("replay") else not is_heavy or bool(config.getoption("machine"))
    # A test with none of the chosen machines has pytest's placeholder here, and would count as skipped.
    if not isinstance(machine := parameters["machine"], str):
        return False
    limits = [marker.args for marker in item.callspec.marks if marker.name == "machines"]
    return machine == "mac" or all(machine in names for names in limits)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """All that is collected stays in use, so no garbage collection need go through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(config, item)])
    wanted = (item for item in items if is_wanted(config, item))
    items[:] = sorted(wanted, key=lambda item: not item.get_closest_marker("waits"))


def pytest_sessionfinish(session):
    """In CI a skip fails the run, unless its reason is a line of PINFOLD_TEST_EXPECTED_SKIPS."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if not os.environ.get("CI") or hasattr(session.config, "workerinput"):
        return
    reasons = {report.longrepr[2].removeprefix("Skipped: ") for report in reporter.stats.get("skipped", ())}
    for reason in sorted(reasons - set(os.environ.get("PINFOLD_TEST_EXPECTED_SKIPS", "").splitlines())):
        reporter.write_line(f"\nUNEXPECTED SKIP: {reason}", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux")


@pytest.fixture(scope="session")
def scratch_space(pytestconfig):
    """A folder that every user can reach, outside the temp folders that the sandbox replaces."""
    return pytestconfig.stash[SCRATCH]


@pytest.fixture(scope="session")
def zygote(pytestconfig):
    if sys.platform != "linux":
        yield None  # On macOS a fork without an exec is not safe.
        return
    path = [] if os.environ.get("PINFOLD_TEST_PROGRAM") else [pytestconfig.rootpath]
    with contextlib.closing(Zygote(path)) as started:
        yield started


@pytest.fixture(scope="session")
def need():
    """`need("curl")` is the program's path. Without it the test skips."""

    def find(program):
        path = shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")
        if path is None:
            pytest.skip(f"{program} is not installed")
        return path

    return find
