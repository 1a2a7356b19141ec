"""With import_main, as with spawn, a worker runs the top of the script and keeps its globals."""

from dataclasses import dataclass

from executor import Pool

RATE = 3
history = ["start"]


@dataclass
class Step:
    value: int


def evaluate(formula):
    history.append(formula)
    return Step(eval(formula)), list(history)


if __name__ == "__main__":
    history.append("only in the client")
    with Pool(1, import_main=True) as pool:
        for step, seen in pool.map(evaluate, ["RATE + 1", "RATE * 2"]):
            print(step, type(step) is Step, seen)
