"""The Linux walls' tables and pure decisions, for kernels and processors that the tests do not run on."""

import ast
import re
import sys
from pathlib import Path

import pytest

if sys.platform != "linux":
    pytest.skip("needs Linux", allow_module_level=True)

from fsguard.linux import choice
from fsguard.linux.kernel import _abi, bpf, build_abi, seccomp
from fsguard.linux.kernel.features import features_of
from fsguard.linux.kernel.syscalls import ARCHITECTURES
from fsguard.linux.no_namespaces import filter

HEADERS = {"x86_64": "x86_64-linux-gnu/asm/unistd_64.h", "aarch64": "asm-generic/unistd.h"}


def action(code, architecture, number, *arguments):
    """What the kernel would make of a call under this filter."""
    return bpf.run(bpf.disassemble(code), [*arguments, *[0] * (6 - len(arguments))], number, architecture)


@pytest.mark.parametrize("cpu", ARCHITECTURES)
def test_call_numbers_are_those_of_the_kernels_headers(cpu):
    header = Path("/usr/include", HEADERS[cpu])
    if not header.exists():
        pytest.skip(f"there is no {header}")
    known = {
        name: int(it) for name, it in re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", header.read_text())
    }
    known.setdefault("newfstatat", known.get("fstatat"))
    ours = ARCHITECTURES[cpu].numbers
    assert set(ours) - set(known) <= {"fchmodat2"}
    assert {name: ours[name] for name in ours if name in known}.items() <= known.items()
    lacking = set(ARCHITECTURES["x86_64"].numbers) - set(ours)
    assert not lacking & set(known)


@pytest.mark.parametrize("cpu", ARCHITECTURES)
@pytest.mark.parametrize("landlock", [0, 1, 4, 6, 9])
def test_the_filter_traps_what_landlock_leaves_open(cpu, landlock):
    architecture, features = ARCHITECTURES[cpu], features_of((6, 8), landlock)
    rules = filter.rules(features, seccomp.rules(features, True))
    code = seccomp.compile_filter(architecture, rules)

    def on(name, *arguments):
        return action(code, architecture.audit_code, architecture.numbers[name], *arguments)

    assert set(rules) <= set(ARCHITECTURES["x86_64"].numbers)
    assert action(code, 0x40000003, 1) == bpf.KILL
    assert action(code, architecture.audit_code, 0x40000001) == bpf.ABSENT
    assert (on("write", 1), on("write", 960), on("openat", 0, 0, 0)) == (bpf.ALLOW, bpf.NOTIFY, bpf.NOTIFY)
    assert on("ioctl", 0, 0x5412 | 1 << 32) == bpf.REFUSE
    assert (on("kill", 1, 9) == bpf.ALLOW) == (landlock >= 6)
    assert (on("socket", 1, 2) == bpf.ALLOW) == (landlock >= 9)
    assert (on("ptrace") != bpf.REFUSE) == (landlock >= 1)


@pytest.mark.parametrize("restarts", ["kernel", "tracer", "none"])
def test_handlers_and_debuggers_are_trapped_only_for_the_tracer(restarts):
    rules = seccomp.rules(features_of((7, 4), 9, restarts=restarts), False)
    assert ("rt_sigaction" in rules, "ptrace" in rules) == (restarts == "tracer",) * 2


@pytest.mark.parametrize("cpu", ARCHITECTURES)
def test_the_gate_refuses_each_call_that_is_trapped_only_to_be_recorded(cpu):
    architecture, features = ARCHITECTURES[cpu], features_of((5, 15), 0)
    rules = filter.rules(features, seccomp.rules(features, True))
    strict, trapping = (
        seccomp.compile_filter(architecture, rules),
        seccomp.compile_for_tree(architecture, rules),
    )
    gates, recorded = seccomp.TrapRules(), set()
    gates.load({name: bpf.assemble(rule) for name, rule in rules.items()})
    for name in rules.keys() & architecture.numbers.keys():
        for arguments in ([0] * 6, [1, 2, 0, 0, 0, 0], [40, 0x5412, 0, 0, 0, 0], [1 << 28] * 6):
            call = (architecture.audit_code, architecture.numbers[name], *arguments)
            meant, given = action(strict, *call), action(trapping, *call)
            if given == bpf.NOTIFY and (code := gates.refusal(name, arguments)):
                given = bpf.ERRNO | code
                recorded.add(name)
            assert given == meant
    assert recorded >= {"mount", "bpf", "ioctl", "clone", "socket"} and "clone3" not in recorded


def test_the_committed_declarations_are_those_of_their_source(tmp_path):
    build_abi.write(str(tmp_path / "_abi.py"))
    assert ast.dump(ast.parse((tmp_path / "_abi.py").read_text())) == ast.dump(
        ast.parse(Path(_abi.__file__).read_text())
    )


@pytest.mark.parametrize(
    ("release", "built", "off", "absence"),
    [
        ((5, 19), True, False, ""),
        ((6, 8), False, False, "not built"),
        ((6, 8), True, True, "switched off"),
        ((5, 15), True, False, "kernel too old"),
    ],
)
def test_an_absent_c_core_has_a_named_reason(release, built, off, absence):
    features = features_of(release, 1, core=built, switched_off=off)
    assert (features.core_absence, bool(features.core)) == (absence, not absence)


def test_only_a_kernel_without_landlock_has_losses():
    assert choice.losses(features_of((5, 15), 1), "strict") == {}
    assert list(choice.losses(features_of((6, 8), 0), "compat")) == ["other-processes"]


def test_the_docs_show_the_apparmor_profile_that_doctor_prints():
    page = (Path(__file__).parents[3] / "docs/restricted.md").read_text()
    assert choice.apparmor_profile("/path/to/venv/bin/python3") in page
