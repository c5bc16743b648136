"""The gate: it answers the tree's trapped calls.

Its law is that the wall never grants what the gate may refuse. A thread of the tree can rewrite a call's
arguments while the call waits, so the gate copies them once, decides, and performs the call itself. It lets
a call continue only where the wall would stop a rewritten one, and for exec, whose rules are guardrails.

The gate shares the tree's mounts and network but not its processes, and holds no capability. Its working
folder is the host's /proc: `1234/cwd` and `self/fd/5` are paths into that, and `/proc` is the tree's own.
"""
