"""A call limits its own time with SIGALRM, as it runs in the main thread."""

import signal
import time

from executor import Pool


class TooSlow(Exception):
    pass


def expire(number, frame):
    raise TooSlow


def limited(seconds):
    signal.signal(signal.SIGALRM, expire)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        time.sleep(60)
    except TooSlow:
        return "gave up"
    return "slept"


with Pool(1) as pool:
    print(list(pool.map(limited, [0.01, 0.01])))
