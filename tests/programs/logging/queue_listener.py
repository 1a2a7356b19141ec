"""Workers log through a Manager's queue to a listener, as the logging cookbook advises."""

import logging
import logging.handlers
import multiprocessing
import sys

from executor import Pool


def start(queue):
    root = logging.getLogger()
    root.handlers = [logging.handlers.QueueHandler(queue)]
    root.setLevel(logging.INFO)


def work(n):
    logging.info("item %d", n)


if __name__ == "__main__":
    with multiprocessing.Manager() as manager:
        queue = manager.Queue()
        listener = logging.handlers.QueueListener(queue, logging.StreamHandler(sys.stdout))
        listener.start()
        with Pool(1, initializer=start, initargs=(queue,)) as pool:
            list(pool.map(work, range(3)))
        listener.stop()
