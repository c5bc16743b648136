"""What the gate reads of a process in /proc."""

import os
import signal
import subprocess

import pytest

from fsguard.linux.gate import holding, processes

pytestmark = pytest.mark.linux


def test_a_file_is_found_though_its_descriptor_moves_during_the_search(tmp_path, monkeypatch):
    monkeypatch.chdir("/proc")
    written, read = (os.open(tmp_path / name, os.O_CREAT | how) for name, how in (("w", 1), ("r", 0)))
    list_folder, moved = os.listdir, []

    def list_and_move(path):
        names = list_folder(path)
        if not moved:
            moved.append(os.dup2(written, max(map(int, names)) + 1))
            os.close(written)
        return names

    monkeypatch.setattr(os, "listdir", list_and_move)
    found = set(processes.written_by(int(os.readlink("self"))))
    assert [os.fstat(it).st_ino in found for it in (*moved, read)] == [True, False]
    os.close(*moved), os.close(read)


def test_a_refused_process_is_stopped_though_python_was_built_for_an_old_kernel(monkeypatch):
    """As conda-forge's is."""
    monkeypatch.delattr(signal, "pidfd_send_signal", raising=False)
    monkeypatch.chdir("/proc")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        holding.explain(handle := holding.handle_of(process.pid), b"/a", signal.SIGTERM)
        os.close(handle)
    assert process.returncode == -signal.SIGTERM
