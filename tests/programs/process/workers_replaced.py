"""With max_tasks_per_child, each new worker runs the initializer and counts from zero."""

import multiprocessing

from executor import Pool


def start():
    global handled
    handled = 0


def work():
    global handled
    handled += 1
    return handled


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    with Pool(1, mp_context=context, initializer=start, max_tasks_per_child=2) as pool:
        print([pool.submit(work).result() for _ in range(5)])
