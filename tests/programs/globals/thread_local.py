"""A global threading.local keeps one session for a worker's calls."""

import threading

from executor import Pool

local = threading.local()


def fetch(page):
    if not hasattr(local, "session"):
        local.session = f"opened for {page}"
    return page, local.session


if __name__ == "__main__":
    with Pool(1) as pool:
        print(list(pool.map(fetch, ["a", "b", "c"])))
