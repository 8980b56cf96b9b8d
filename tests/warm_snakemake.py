"""`python -m snakemake` in a fork of a process that has imported Snakemake, which is most of a short run.

That process has loaded nothing of kernelgrid, so each run imports the library and reads the rules afresh.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import time
from functools import cache
from importlib import import_module

from forks import run_and_leave

_MESSAGE_BYTES = 1 << 20
_IMPORTED_LATER = ("smart_open", "pydantic.main", "pydantic.fields", "pydantic.type_adapter")


class WarmSnakemake:
    """Serves one run at a time, and ends with this process."""

    def __init__(self, environment):
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, __file__, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )

    def run(self, words, folder, environment, timeout_s):
        """Returns the exit status, and stdout with stderr."""
        reader, writer = os.pipe()
        with os.fdopen(reader, "rb", buffering=0) as pipe:
            with os.fdopen(writer, "wb"):
                request = json.dumps([words, folder.resolve(), environment], default=os.fspath)
                socket.send_fds(self._channel, [request.encode()], [writer])
            pid, output, deadline = self._answer(), b"", time.monotonic() + timeout_s
            try:
                while select.select([pipe], [], [], max(deadline - time.monotonic(), 0))[0]:
                    if not (more := pipe.read(_MESSAGE_BYTES)):
                        break
                    output += more
                else:
                    raise subprocess.TimeoutExpired(["snakemake", *words], timeout_s, output)
            except BaseException:
                os.kill(pid, signal.SIGKILL)  # it is not reaped before `_status` asks
                self._status()
                raise
        return self._status(), output.decode()

    def _status(self):
        self._channel.send(b"wait")
        return self._answer()

    def _answer(self):
        answer = self._channel.recv(_MESSAGE_BYTES)
        assert answer, f"the warm Snakemake exited with {self._process.wait()}"
        return int(answer)


@cache
def import_what_each_run_would():
    import_module("snakemake.cli").get_argument_parser()  # which imports the plugins
    for name in _IMPORTED_LATER:
        import_module(name)


def _fork_for_each_request(channel):
    """Returns in each fork, with its request."""
    with channel:
        while True:
            request, descriptors, *_ = socket.recv_fds(channel, _MESSAGE_BYTES, 1)
            if not request:
                os._exit(0)
            if not (pid := os.fork()):
                return *json.loads(request), *descriptors
            os.close(*descriptors)
            channel.send(b"%d" % pid)
            if not channel.recv(_MESSAGE_BYTES):
                os._exit(0)
            channel.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _main(descriptor):
    del sys.path[0]
    gc.disable()
    import_what_each_run_would()
    gc.freeze()
    gc.enable()
    words, folder, environment, output = _fork_for_each_request(socket.socket(fileno=int(descriptor)))
    for stream in (1, 2):
        os.dup2(output, stream)
    os.close(output)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = words
    sys.path.insert(0, folder)
    run_and_leave(lambda: runpy.run_module("snakemake", run_name="__main__", alter_sys=True))


if __name__ == "__main__":
    _main(*sys.argv[1:])
