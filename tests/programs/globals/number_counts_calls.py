"""A worker keeps a number that two functions share, and the client keeps its own."""

from executor import Pool

handled = 0


def handle(_):
    global handled
    handled += 1


def total():
    return handled


with Pool(1) as pool:
    list(pool.map(handle, range(5)))
    print(pool.submit(total).result(), handled)
