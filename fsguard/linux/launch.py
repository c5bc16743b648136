"""The life of the gate's process, from the supervisor's fork to the end of the tree.

    supervisor -> gate -> reaper -> command

With namespaces, each of the gate and the reaper is killed by the kernel when its parent dies, and the reaper
takes the whole PID namespace with it.
"""

import contextlib
import gc
import itertools
import os
import resource
import signal
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from fsguard import channel
from fsguard.channel import Channel
from fsguard.events import Event
from fsguard.linux import kernel, late_imports, mounts, namespaces, seccomp
from fsguard.linux.features import Features
from fsguard.linux.gate import parts, waits
from fsguard.linux.gate.loop import Channels, Gate
from fsguard.linux.layout import Layout
from fsguard.linux.messages import Broken, Ready
from fsguard.linux.reaper import Reaper
from fsguard.policy import Policy
from fsguard.wall import Decided, Listeners, WallError


class Plan(NamedTuple):
    policy: Policy
    layout: Layout
    features: Features
    terminal: bytes | None


def _explained(error: Exception) -> WallError:
    if isinstance(error, WallError):
        return error
    if isinstance(error, EOFError | ConnectionError):
        return WallError("the sandbox's first process has died, so the command was ended")
    if isinstance(error, OSError) and error.filename:
        return WallError(f"the sandbox cannot be set up at {os.fsdecode(error.filename)}: {error.strerror}")
    return WallError(f"the sandbox failed: {error!r}")


def live(parent: Channel, kept: list[int], work: Callable[[], None]) -> NoReturn:
    """Run a forked process that has only the `kept` descriptors, and never returns into its parent's code."""
    try:
        null = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(null, stream)
        # A Python that was built without close_range tries each number.
        highest = max(map(int, os.listdir("/proc/self/fd")))
        edges = [2, *sorted([parent.fileno(), *kept]), highest + 1]
        for low, high in itertools.pairwise(edges):
            os.closerange(low + 1, high)
        work()
    except Exception as error:
        with contextlib.suppress(OSError):
            parent.send(Broken(_explained(error)))
    finally:
        os._exit(0)


def be_reaper(gate: Channel, plan: Plan, rules: seccomp.Rules) -> None:
    os.chdir("/")
    kernel.drop_capabilities()
    # This process's memory and environment are the supervisor's, and the tree can see it.
    kernel.prctl(kernel.PR_SET_DUMPABLE, 0)
    reaper = Reaper(gate, plan.layout, plan.features, seccomp.compile_filter(kernel.ARCHITECTURE, rules))
    gate.send(Ready())
    reaper.serve()


def become_gate() -> None:
    """For after the reaper's fork, which must inherit none of this."""
    # Out of the caller's process group, Ctrl-Z and a `kill -STOP` of the job leave the gate running.
    os.setpgid(0, 0)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    signal.signal(waits.INTERRUPT, lambda *_: None)
    kernel.drop_capabilities()


def serve(gate: Gate, channels: Channels, reaper: int, published: bytes, listeners: Listeners) -> list[Event]:
    state, _ = channels.reaper.receive()
    if isinstance(state, Broken):
        raise state.error
    descriptors = [os.open(published, os.O_PATH), *(group[0].detach() for group in listeners)]
    channels.supervisor.send(Ready(reaper), descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    return gate.serve()


def _die_with_parent() -> None:
    """If the parent died before this, the first use of its channel fails instead."""
    kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)


def _be_first_process(gate: Channel, plan: Plan) -> None:
    _die_with_parent()
    os.chdir("/")
    mounts.build(plan.layout, plan.terminal)
    be_reaper(gate, plan, seccomp.rules(plan.features, plan.layout.reads != "unwatched"))


def be_gate(plan: Plan, supervisor: Channel, network: Channel) -> None:
    _die_with_parent()
    late_imports.restrict(plan.layout)
    namespaces.enter()
    os.chdir("/proc")
    near, far = channel.pair()
    reaper = namespaces.fork_first_process()
    if reaper == 0:
        live(far, [], lambda: _be_first_process(far, plan))
    far.close()
    try:
        listeners = namespaces.listen(53)
        become_gate()
        channels = Channels(supervisor, network, near)
        gate = Gate(
            parts.assemble(plan.policy, plan.layout, reaper, network, listeners), plan.features, channels
        )
        events = serve(gate, channels, reaper, mounts.PUBLISHED, listeners)
    finally:
        os.kill(reaper, signal.SIGKILL)
        os.waitpid(reaper, 0)
    supervisor.send(Decided(events))


def start(work: Callable[[Channel, Channel], None]) -> tuple[int, Channel, Channel]:
    """Fork the gate, from a process that has one thread. Gives its pid and its two channels."""
    control, far_control = channel.pair()
    network, far_network = channel.pair()
    # A collection in a child would copy the pages that it shares, and close descriptors that it has reused.
    gc.freeze()
    gc.enable()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    pid = os.fork()
    if pid == 0:
        signal.set_wakeup_fd(-1)
        live(far_control, [far_network.fileno()], lambda: work(far_control, far_network))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    far_control.close()
    far_network.close()
    return pid, control, network
