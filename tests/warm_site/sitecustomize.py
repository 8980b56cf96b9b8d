"""Hands a script of the workflow to tests/warm_scripts.py, and stands in for it until it has ended."""

import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path


def _hand_over(address, words, environment):
    descriptors = []
    for descriptor in [int(each.name) for each in Path("/proc/self/fd").iterdir()]:
        with suppress(OSError):  # the listing's own
            os.fstat(descriptor)
            descriptors.append(descriptor)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as channel:
        channel.connect(address)
        request = json.dumps([words, str(Path.cwd()), environment, descriptors])
        socket.send_fds(channel, [request.encode()], descriptors)
        for descriptor in descriptors:  # a worker's socket and lock must end with the worker
            os.close(descriptor)
        os._exit(int(channel.recv(16) or 1))


def _suits_a_fork(words):
    """The warm worker has imported Triton for the interpreter."""
    if not words[0].endswith("/worker.py"):
        return True
    plan = json.loads(Path(words[words.index("--plan") + 1]).read_bytes())
    return plan["environment"]["device"] == "cpu"


def _main(words):
    environment = dict(os.environ)
    folder, scripts = environment.pop("WARM_SOCKETS"), environment.pop("WARM_SCRIPTS")
    # No script gets this folder, or a worker would count this file among those that a kernel loads.
    if rest := environment.pop("PYTHONPATH").partition(os.pathsep)[2]:
        environment["PYTHONPATH"] = rest
    script = Path(words[0])
    if script.parent == Path(scripts) and Path(folder, script.stem).exists() and _suits_a_fork(words):
        _hand_over(f"{folder}/{script.stem}", words, environment)
    os.execve(sys.executable, sys.orig_argv, environment)


if sys.argv[0].endswith(".py"):
    _main(sys.argv)
