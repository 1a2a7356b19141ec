"""A thread that a call left running finishes before its worker ends."""

import threading
from pathlib import Path

from executor import Pool


def save():
    threading.main_thread().join()
    Path("saved").touch()


def work():
    threading.Thread(target=save).start()


with Pool(1) as pool:
    pool.submit(work).result()
print(Path("saved").exists())
