"""Every bound on what a client can make the proxy hold or wait for."""

import contextlib
import resource
from typing import NamedTuple

HEAD_BYTES = 64 * 1024
HELLO_BYTES = 64 * 1024
SPARE_DESCRIPTORS = 256


class Limits(NamedTuple):
    """The proxy's bounds on connections and waits.

    Times are in seconds. None of them applies to an open tunnel or to a response under way.
    """

    connections: int = 10_000
    handshake: float = 30
    keep_alive: float = 120
    resolve: float = 10
    connect: float = 15


def affordable_connections(wanted: int) -> int:
    """Raise the soft descriptor limit as far as `wanted` connections need, and say how many fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * wanted + SPARE_DESCRIPTORS
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    with contextlib.suppress(ValueError, OSError):  # macOS has a ceiling below its "unlimited" hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return max(soft - SPARE_DESCRIPTORS, soft // 2) // 2
