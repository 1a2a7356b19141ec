"""The initializer changes a global dict that already has entries, through a helper."""

from executor import Pool

CONFIG = {"device": "cpu", "batch": 8}


def choose(device):
    CONFIG["device"] = device


def start():
    choose("accelerator")


def describe():
    return dict(CONFIG)


if __name__ == "__main__":
    with Pool(1, initializer=start) as pool:
        print([pool.submit(describe).result() for _ in range(2)], CONFIG)
