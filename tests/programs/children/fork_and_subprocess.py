"""Calls fork, and run programs that see the script's environment and write to its stdout."""

import os
import subprocess

from executor import Pool

os.environ["GREETING"] = "hello"


def forked(status):
    pid = os.fork()
    if pid == 0:
        os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def shell():
    os.system("echo $GREETING")
    return subprocess.check_output("yes | head -n 2", shell=True, text=True)


with Pool(1) as pool:
    print(pool.submit(shell).result(), list(pool.map(forked, [0, 3])))
