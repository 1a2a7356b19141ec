"""The initializer's signal handlers, directory, environment and umask hold in every call."""

import os
import signal

from executor import Pool

received = []


def start():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, lambda number, _: received.append(number))
    os.chdir("scratch")
    os.environ["ROLE"] = "worker"
    os.umask(0o077)


def describe(n):
    signal.raise_signal(signal.SIGUSR1)
    os.mkdir(f"made{n}")
    return (
        signal.getsignal(signal.SIGINT) is signal.SIG_IGN,
        len(received),
        os.path.basename(os.getcwd()),
        os.environ["ROLE"],
        oct(os.stat(f"made{n}").st_mode),
    )


os.mkdir("scratch")
with Pool(1, initializer=start) as pool:
    print(*pool.map(describe, range(3)), sep="\n")
