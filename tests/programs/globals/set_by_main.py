"""Calls see globals that main() set from the command line before it made the pool."""

import argparse

from executor import Pool

table = {}


def score(word):
    return args.weight * table.get(word, 0)


def main():
    global args
    parser = argparse.ArgumentParser()
    parser.add_argument("--weight", type=int)
    args = parser.parse_args(["--weight", "3"])
    table.update(good=2, bad=-1)
    with Pool(2) as pool:
        print(list(pool.map(score, ["good", "bad", "other"])))


if __name__ == "__main__":
    main()
