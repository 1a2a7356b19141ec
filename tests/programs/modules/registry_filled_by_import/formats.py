SUFFIXES = ["txt"]


def known():
    return SUFFIXES
