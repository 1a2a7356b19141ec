THRESHOLD = 1
PATHS = {"data": "here"}


def describe():
    return THRESHOLD, PATHS
