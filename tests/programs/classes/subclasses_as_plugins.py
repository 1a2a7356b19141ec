"""A call finds the script's checks through __subclasses__."""

from executor import Pool


class Check:
    pass


class NotEmpty(Check):
    def passes(self, text):
        return bool(text)


class Lower(Check):
    def passes(self, text):
        return text == text.lower()


def failures(text):
    return [check.__name__ for check in Check.__subclasses__() if not check().passes(text)]


if __name__ == "__main__":
    with Pool(1) as pool:
        print(list(pool.map(failures, ["", "Abc", "abc"])))
