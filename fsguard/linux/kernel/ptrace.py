"""ptrace(2), and what differs between x86-64 and arm64 when a signal interrupts a system call."""

import contextlib
import errno
import signal
import struct
from typing import NamedTuple

from fsguard.linux.kernel import libc
from fsguard.linux.kernel._abi import ffi

TRACEME, CONT, ATTACH, DETACH, SYSCALL = 0, 7, 16, 17, 24
SEIZE, INTERRUPT, LISTEN = 0x4206, 0x4207, 0x4208
_PEEKDATA, _POKEDATA, _GETEVENTMSG, _GETREGSET, _SETREGSET, _NT_PRSTATUS = 2, 5, 0x4201, 0x4204, 0x4205, 1
_GETSIGINFO, _SETSIGINFO, _GETSIGMASK, _SETSIGMASK = 0x4202, 0x4203, 0x420A, 0x420B
# The start of `struct ptrace_syscall_info`.
_GET_SYSCALL_INFO, _SYSCALL_INFO, _ENTRY, _SECCOMP = 0x420E, struct.Struct("B23x4Q"), 1, 3
# A `siginfo_t` with the code of a PTRACE_EVENT_SECCOMP stop.
_SECCOMP_STOP = struct.pack("3i116x", signal.SIGTRAP, 0, signal.SIGTRAP | 7 << 8)
EVENT_FORK, EVENT_VFORK, EVENT_CLONE, EVENT_EXEC, EVENT_EXIT, EVENT_STOP = 1, 2, 3, 4, 6, 128
O_TRACESYSGOOD, O_EXITKILL = 1, 1 << 20
# What a stop at the entry to a call, or at its exit, reports in place of a signal.
SYSCALL_STOP = signal.SIGTRAP | 0x80
# For `wait`: threads as well as processes, and only those of the calling thread.
WALL, WNOTHREAD = 0x40000000, 0x20000000

# The kernel's own results for an interrupted call. The first becomes EINTR if a handler without SA_RESTART
# runs, and the second never does. Otherwise the call is made again.
ERESTARTSYS, ERESTARTNOINTR = 512, 513

Registers = tuple[int, ...]
# A stack pointer and a program counter.
CodePosition = tuple[int, int]
LOSES_FIRST_ARGUMENT = libc.MACHINE == "aarch64"
# Places in x86-64's `struct user_regs_struct`.
_R10, _R9, _R8, _RAX, _RDX, _RSI, _RDI, _ORIG_RAX, _RIP, _RSP = 7, 8, 9, 10, 12, 13, 14, 15, 16, 19
# arm64's `svc #0`.
_SVC = 0xD4000001
_WORD = (1 << 64) - 1
_PTRACE = libc.ARCHITECTURE.numbers["ptrace"]
# Every signal of a traced process waits for these calls, so they skip the conversions of `libc.syscall`.
_ptrace = ffi.cast("long(*)(long, long, long, uintptr_t, uintptr_t)", libc.library.syscall)


class Interruption(NamedTuple):
    """A system call that a signal is about to end, as the thread's registers show it."""

    number: int
    arguments: list[int]
    # Of the instruction after the call, as seccomp reports it.
    address: int
    stack: int
    # What the result register and the program counter must hold for the call to be made again.
    again: tuple[int, int]


def _on_x86_64(registers: Registers) -> Interruption | None:
    """The kernel settles the result after the tracer has looked, so ERESTARTSYS is still in rax."""
    number, address = registers[_ORIG_RAX], registers[_RIP]
    if registers[_RAX] != -ERESTARTSYS & _WORD or number == _WORD:
        return None
    arguments = [registers[it] for it in _ARGUMENTS]
    return Interruption(number, arguments, address, registers[_RSP], (number, address - 2))


def _on_aarch64(registers: Registers) -> Interruption | None:
    """The kernel rewinds the call before the tracer looks, and may undo that afterwards.

    So this is only a guess: the thread may stand anywhere. The signal frame shows whether it was right.
    """
    sp, pc = registers[31:33]
    return Interruption(registers[8], list(registers[:6]), pc + 4, sp, (registers[0], pc))


# The NT_PRSTATUS registers, and which are the stack pointer, program counter, call's number and result.
_REGISTERS, interruption, _SP, _PC, _NUMBER, _RESULT = {
    "x86_64": (struct.Struct("27Q"), _on_x86_64, _RSP, _RIP, _ORIG_RAX, _RAX),
    "aarch64": (struct.Struct("34Q"), _on_aarch64, 31, 32, 8, 0),
}[libc.MACHINE]
# The registers in which a program passes a call's arguments and number, and the length of the instruction.
# Then where a handler's `struct rt_sigframe`, at its stack pointer, keeps the result and the program counter.
_ARGUMENTS, _ASKED, _CALL_BYTES, _SAVED = {
    "x86_64": ((_RDI, _RSI, _RDX, _R10, _R8, _R9), _RAX, 2, (152, 176)),
    "aarch64": ((0, 1, 2, 3, 4, 5), 8, 4, (312, 568)),
}[libc.MACHINE]


def request(what: int, thread: int, data: int = 0, address: int = 0) -> None:
    libc.checked(_ptrace(_PTRACE, what, thread, address, data))


def _fetch(what: int, thread: int, address: int = 0) -> int:
    word = ffi.new("uint64_t *")
    request(what, thread, int(ffi.cast("uintptr_t", word)), address)
    return int(word[0])


def event_message(thread: int) -> int:
    """The new thread's id after a fork or a clone, and the thread's former id after an exec."""
    return _fetch(_GETEVENTMSG, thread)


def _exchange(what: int, thread: int, data: bytes) -> bytes:
    """For a request that reads or fills a buffer, and may want its size."""
    buffer = ffi.new("char[]", data)
    request(what, thread, int(ffi.cast("uintptr_t", buffer)), len(data))
    return bytes(ffi.buffer(buffer, len(data)))


def signal_mask(thread: int) -> int:
    return _fetch(_GETSIGMASK, thread, 8)


def set_signal_mask(thread: int, mask: int) -> None:
    _exchange(_SETSIGMASK, thread, struct.pack("Q", mask))


def _transfer(what: int, thread: int, data: bytes) -> bytes:
    buffer = ffi.new("char[]", data)
    vector = ffi.new("struct iovec *", (int(ffi.cast("uintptr_t", buffer)), len(data)))
    request(what, thread, int(ffi.cast("uintptr_t", vector)), _NT_PRSTATUS)
    return bytes(ffi.buffer(buffer))


def peek(thread: int, address: int) -> int:
    return _fetch(_PEEKDATA, thread, address & _WORD)


def registers_of(thread: int) -> Registers:
    return _REGISTERS.unpack_from(_transfer(_GETREGSET, thread, bytes(_REGISTERS.size)))


def _change(thread: int, registers: Registers, changes: dict[int, int]) -> None:
    values = (changes.get(*it) & _WORD for it in enumerate(registers))
    _transfer(_SETREGSET, thread, _REGISTERS.pack(*values))


def is_in(thread: int, name: str) -> bool:
    """Whether a stopped thread is making this system call."""
    return registers_of(thread)[_NUMBER] == libc.ARCHITECTURE.numbers[name]


def _call_at(stop: int, thread: int) -> tuple[int, ...] | None:
    fields = _SYSCALL_INFO.unpack(_exchange(_GET_SYSCALL_INFO, thread, bytes(_SYSCALL_INFO.size)))
    return fields[1:] if fields[0] == stop else None


def entered(thread: int) -> tuple[int, ...] | None:
    """A call's number and first three arguments, for a thread at the entry to it. None at its exit."""
    return _call_at(_ENTRY, thread)


def original_x0(thread: int) -> int | None:
    """arm64's copy of the first argument of the last call that the thread entered.

    No register set has it. PTRACE_GET_SYSCALL_INFO shows it at a seccomp stop, and knows one only by its
    `si_code`, which a tracer may set. Setting the call's number instead would overwrite the copy.
    """
    true = _exchange(_GETSIGINFO, thread, bytes(len(_SECCOMP_STOP)))
    _exchange(_SETSIGINFO, thread, _SECCOMP_STOP)
    try:
        call = _call_at(_SECCOMP, thread)
    finally:
        _exchange(_SETSIGINFO, thread, true)
    return call[1] if call else None


def position_of(registers: Registers) -> CodePosition:
    return registers[_SP], registers[_PC]


def position_after_call(thread: int, registers: Registers) -> CodePosition | None:
    """On arm64, the position after the `svc` that the thread stands just before or just after, if it does."""
    stack, counter = position_of(registers)
    for address in (counter, counter - _CALL_BYTES):
        with contextlib.suppress(OSError):
            if peek(thread, address) & 0xFFFFFFFF == _SVC:
                return stack, address + _CALL_BYTES
    return None


def fail_call(thread: int, code: int) -> None:
    """For a thread at the exit from a call."""
    _change(thread, registers_of(thread), {_RESULT: -code})


def fail_exit(thread: int) -> None:
    """For a thread at the entry to `exit_group`: a status of 0 becomes 1."""
    if not (registers := registers_of(thread))[_ARGUMENTS[0]] & 0xFF:
        _change(thread, registers, {_ARGUMENTS[0]: 1})


def restart(thread: int, call: Interruption) -> bool:
    """Make the call again after the handler, if the signal frame says that it is to fail with EINTR.

    For a thread that has stopped again, right after the delivery. False if no handler is about to run.
    """
    frame = registers_of(thread)[_SP]
    if frame == call.stack:
        return False
    if [_fetch(_PEEKDATA, thread, frame + offset) for offset in _SAVED] == [
        -errno.EINTR & _WORD,
        call.address,
    ]:
        for offset, value in zip(_SAVED, call.again, strict=True):
            request(_POKEDATA, thread, value, frame + offset)
    return True


class Return(NamedTuple):
    """A system call that has just returned."""

    number: int
    arguments: list[int]
    result: int
    registers: Registers


def returned(registers: Registers) -> Return:
    """The call that has just returned. If none has, x86-64 gives a number that no call has.

    On arm64 this is only a guess, and its first argument is the result: see gate/returns.py.
    """
    result = registers[_RESULT]
    arguments = [registers[it] for it in _ARGUMENTS]
    return Return(registers[_NUMBER], arguments, result - (result >> 63 << 64), registers)


def rewind(thread: int, call: Return, name: str, arguments: list[int]) -> None:
    """Has the thread go back, and make this call in place of the one that has returned."""
    back = {_ASKED: libc.ARCHITECTURE.numbers[name], _PC: call.registers[_PC] - _CALL_BYTES}
    _change(thread, call.registers, back | dict(zip(_ARGUMENTS, arguments, strict=True)))


def conclude(thread: int, call: Return, result: int) -> None:
    """Puts the thread back where the call had returned, with this result."""
    _change(thread, call.registers, {_RESULT: result})
