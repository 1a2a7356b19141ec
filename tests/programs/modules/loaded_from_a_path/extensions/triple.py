class Result:
    def __init__(self, value):
        self.value = value


def run(n):
    return Result(3 * n)
