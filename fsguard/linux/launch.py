"""The life of the gate's process, from the supervisor's fork to the end of the tree.

    supervisor -> gate -> reaper -> command

Each of the gate and the reaper is killed by the kernel when its parent dies, and the reaper takes the whole
PID namespace with it.
"""

import contextlib
import gc
import itertools
import os
import resource
import signal
from collections.abc import Callable
from typing import NoReturn

from fsguard import channel
from fsguard.channel import Channel
from fsguard.linux import kernel, mounts, namespaces
from fsguard.linux.features import Features
from fsguard.linux.gate import waits
from fsguard.linux.gate.loop import Channels, Gate
from fsguard.linux.layout import Layout
from fsguard.linux.messages import Broken, Ready
from fsguard.linux.reaper import Reaper
from fsguard.policy import Policy
from fsguard.wall import Decided, WallError


def _live(parent: Channel, kept: list[int], work: Callable[[], None]) -> NoReturn:
    """Run a forked process that has only the `kept` descriptors, and never returns into its parent's code."""
    try:
        # If the parent died before this, the first use of its channel fails instead.
        kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
        null = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(null, stream)
        edges = [2, *sorted([parent.fileno(), *kept]), 1 << 30]
        for low, high in itertools.pairwise(edges):
            os.closerange(low + 1, high)
        work()
    except Exception as error:
        cause = str(error) if isinstance(error, WallError) else f"the sandbox failed: {error!r}"
        if isinstance(error, OSError) and error.filename:
            cause = f"the sandbox cannot be set up at {os.fsdecode(error.filename)}: {error.strerror}"
        with contextlib.suppress(OSError):
            parent.send(Broken(cause))
    finally:
        os._exit(0)


def _be_reaper(gate: Channel, layout: Layout, features: Features, terminal: bytes | None) -> None:
    os.chdir("/")
    mounts.build(layout, terminal)
    kernel.drop_capabilities()
    # This process's memory and environment are the supervisor's, and the tree can see it as process 1.
    kernel.prctl(kernel.PR_SET_DUMPABLE, 0)
    reaper = Reaper(gate, layout, features)
    gate.send(Ready())
    reaper.serve()


def _be_gate(
    supervisor: Channel,
    network: Channel,
    policy: Policy,
    layout: Layout,
    features: Features,
    tty: bytes | None,
) -> None:
    namespaces.enter()
    os.chdir("/proc")
    near, far = channel.pair()
    reaper = namespaces.fork_first_process()
    if reaper == 0:
        _live(far, [], lambda: _be_reaper(far, layout, features, tty))
    far.close()
    # Out of the caller's process group, Ctrl-Z and a `kill -STOP` of the job leave the gate running.
    os.setpgid(0, 0)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    signal.signal(waits.INTERRUPT, lambda *_: None)
    listeners = namespaces.listen()
    kernel.drop_capabilities()
    port = listeners.direct[0].getsockname()[1]
    gate = Gate(policy, layout, features, Channels(supervisor, network, near), reaper, port)
    state, _ = near.receive()
    if isinstance(state, Broken):
        raise WallError(state.cause)
    descriptors = [os.open(mounts.PUBLISHED, os.O_PATH), *(group[0].detach() for group in listeners)]
    supervisor.send(Ready(reaper), descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    events = gate.serve()
    os.kill(reaper, signal.SIGKILL)
    os.waitpid(reaper, 0)
    supervisor.send(Decided(events))


def start(
    policy: Policy, layout: Layout, features: Features, terminal: bytes | None
) -> tuple[int, Channel, Channel]:
    """Fork the gate, from a process that has one thread. Gives its pid and its two channels."""
    control, far_control = channel.pair()
    network, far_network = channel.pair()
    # A collection in a child would copy the pages that it shares, and close descriptors that it has reused.
    gc.freeze()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    pid = os.fork()
    if pid == 0:
        signal.set_wakeup_fd(-1)
        _live(
            far_control,
            [far_network.fileno()],
            lambda: _be_gate(far_control, far_network, policy, layout, features, terminal),
        )
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    far_control.close()
    far_network.close()
    return pid, control, network
