"""Waits for trapped calls, and for the gate's other descriptors."""

import select
from collections.abc import Iterable

from fsguard.linux.gate.call import Call, Listener


class Intake:
    def __init__(self, others: Iterable[int]) -> None:
        self.listeners: dict[int, Listener] = {}
        self._others = tuple(others)
        self._watch()

    def add(self, listener: Listener) -> None:
        self.listeners[listener.descriptor] = listener
        self._watch()

    def remove(self, descriptor: int) -> Listener:
        listener = self.listeners.pop(descriptor)
        self._watch()
        return listener

    def wait(self, milliseconds: int) -> tuple[list[Call], list[int]]:
        """The calls that have come, and the descriptors that are readable or, of listeners, have hung up."""
        calls, ready = [], []
        for descriptor, happened in self._poller.poll(milliseconds):
            if descriptor not in self.listeners or happened & select.POLLHUP:
                ready.append(descriptor)
            elif happened & select.POLLIN and (call := self.listeners[descriptor].receive()):
                calls.append(call)
        return calls, ready

    def learn(self, call: Call) -> None:
        """Called with each call that has been decided, before it is answered."""

    def forget(self) -> None:
        """Called when the policy has changed."""

    def _watch(self) -> None:
        self._poller = select.poll()
        for descriptor in (*self.listeners, *self._others):
            self._poller.register(descriptor, select.POLLIN)
