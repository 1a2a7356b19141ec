"""A function sets and reads a global context variable."""

import contextvars

from executor import Pool

request = contextvars.ContextVar("request", default="none")


def handle(name):
    before = request.get()
    token = request.set(name)
    during = request.get()
    request.reset(token)
    return before, during


if __name__ == "__main__":
    with Pool(1) as pool:
        print(list(pool.map(handle, "ab")))
