import os
import socket


def test_the_suite_has_only_loopback_and_a_scratch_home():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    assert os.path.basename(os.environ["HOME"]).startswith("pinfold-home-")
