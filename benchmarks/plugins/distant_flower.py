"""Flower's `legacy` round with its silos behind relay.py, for Flower's own Python to run.

distant_flower.py SECONDS MBIT PEERS/flower_round.py ARGUMENTS
"""

import runpy
import socket
import subprocess
import sys
from pathlib import Path

delay, mbit, *sys.argv = sys.argv[1:]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
Run = __import__("runner").Run
spawn, listener = Run.spawn, socket.create_server(("127.0.0.1", 0))


def behind_relay(run, name, python, script, address, *rest):
    if name == "server":
        own, port = listener.fileno(), address.rpartition(":")[2]
        relay = python, Path(__file__).with_name("relay.py"), str(own), port, delay, mbit
        run.children.append(subprocess.Popen(relay, pass_fds=[own]))
    else:
        address = "{}:{}".format(*listener.getsockname())
    return spawn(run, name, python, script, address, *rest)


Run.spawn = behind_relay
runpy.run_path(sys.argv[0], run_name="__main__")
