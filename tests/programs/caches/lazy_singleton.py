"""A singleton that lives on its class is made once in a worker."""

from executor import Pool


class Engine:
    _instance = None

    def __new__(cls, reason):
        if cls._instance is None:
            cls._instance = super().__new__(cls)
            cls._instance.reason = reason
        return cls._instance


def work(name):
    return Engine(name).reason


if __name__ == "__main__":
    with Pool(1) as pool:
        print([pool.submit(work, name).result() for name in "abc"])
