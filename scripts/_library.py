"""Imported first by every script: finds the library beside it, installed or not."""

import os
import sys

_WORKFLOW = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))  # noqa: PTH120  pathlib costs 10 ms a job
_CHECKOUT = f"{_WORKFLOW}/src"
SCRIPTS = f"{_WORKFLOW}/scripts"

# In a wheel the workflow lies in site-packages/kernelgrid/workflow.
if os.path.isdir(_CHECKOUT):  # noqa: PTH112
    sys.path[0] = _CHECKOUT
else:
    del sys.path[0]
    sys.path.append(os.path.dirname(os.path.dirname(_WORKFLOW)))  # noqa: PTH120
