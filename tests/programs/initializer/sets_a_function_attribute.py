"""The initializer hangs its argument on the function that the calls run."""

from executor import Pool


def translate(word):
    return translate.table[word]


def start(table):
    translate.table = table


if __name__ == "__main__":
    with Pool(2, initializer=start, initargs=({"one": "eins", "two": "zwei"},)) as pool:
        print(list(pool.map(translate, ["two", "one"])))
