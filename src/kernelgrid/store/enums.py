"""The facts that travel between processes and into tables. Each is stored as its value."""

from enum import StrEnum


class Stage(StrEnum):
    """What a measuring process is doing. The value completes a reason, as in "it hung in timing"."""

    STARTING = "starting"
    WAITING = "waiting for the GPU"  # does not count towards a timeout
    HOLDING = "its turn on the GPU"
    COMPILING = "compiling"
    IMPORT = "importing the kernel file"
    INPUTS = "inputs()"
    REFERENCE = "the reference"
    BASELINES = "loading the baselines"
    FIRST_CHECK = "the first check"
    TIMING = "timing"
    PEERS = "the check of the peers"
    LATER_CHECK = "a later check"
    UNCHECKED_CALL = "the kernel"
    PROFILE = "the profile"

    @property
    def precedes_the_kernel(self) -> bool:
        stages = list(Stage)
        return stages.index(self) < stages.index(Stage.FIRST_CHECK)


class CallKind(StrEnum):
    """Which call of the kernel a stored check is about."""

    FIRST = "first"
    CONFIG = "config"  # with another config of its autotuner
    FRESH = "repeat"  # on other values
    AGAIN = "again"  # on the same values
    ONE_INPUT = "one_input"  # after a call on which only one input differed
    STREAM = "stream"  # on a new stream
    RELAUNCH = "relaunch"  # one of many launches, of which only some differed


class Flag(StrEnum):
    """What a reader of a time should know. docs/timing.md explains each."""

    NOISY = "noisy"
    THROTTLED = "throttled"
    SHARED_GPU = "shared_gpu"
    TIMER_FALLBACK = "timer_fallback"
    GAPS = "gaps"
    UNSETTLED = "unsettled"
    UPCAST = "upcast"
    BYTES_OVERCOUNTED = "bytes_overcounted"
    BEATS_LIMIT = "beats_limit"
