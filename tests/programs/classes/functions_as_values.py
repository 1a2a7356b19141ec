"""A function or class that goes to a call and back is still the script's own."""

from executor import Pool


def mean(values):
    return sum(values) / len(values)


def middle(values):
    return sorted(values)[len(values) // 2]


class Report:
    pass


NAMES = {mean: "mean", middle: "median"}


def apply(statistic):
    return statistic, NAMES[statistic], Report


with Pool(1) as pool:
    for statistic, name, kind in pool.map(apply, NAMES):
        print(NAMES.get(statistic), name, kind is Report)
