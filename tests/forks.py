"""The end of a fork that has run a program."""

import atexit
import os
import sys
import threading


def run_and_leave(program):
    """As Python exits, but for freeing each object, which would copy most of the parent's memory."""
    try:
        program()
        code = 0
    except SystemExit as error:
        if not isinstance(code := error.code or 0, int):
            raise
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
