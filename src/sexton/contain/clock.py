"""The clock of leases and fences."""

import time

# Elsewhere than on Linux, the monotonic clock of the C library is the nearest to it.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def boot_time() -> float:
    """Unlike `time.monotonic` and every timer, it goes on while the machine is suspended."""
    return time.clock_gettime(_CLOCK)
