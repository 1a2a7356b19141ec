"""Calls write to a file that the top of the script opened for appending."""

from pathlib import Path

from executor import Pool

journal = open("journal.txt", "a", buffering=1)


def record(n):
    journal.write(f"item {n}\n")


if __name__ == "__main__":
    with Pool(1) as pool:
        list(pool.map(record, range(3)))
    journal.close()
    print(Path("journal.txt").read_text())
