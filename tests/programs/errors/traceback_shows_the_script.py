"""The remote traceback has the script's name, functions and failing lines."""

from executor import Pool


def ratio(n):
    return 100 // n


def report(n):
    return f"{ratio(n)}%"


with Pool(1) as pool:
    trace = str(pool.submit(report, 0).exception().__cause__)
for part in ("main.py", "in ratio", "return 100 // n", "in report", "ZeroDivisionError"):
    print(part, part in trace)
