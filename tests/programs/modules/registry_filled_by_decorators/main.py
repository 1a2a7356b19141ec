"""A module's registry holds the functions that the script registered by decorator."""

import metrics

from executor import Pool


@metrics.register
def spread(values):
    return max(values) - min(values)


with Pool(1) as pool:
    print(pool.submit(metrics.evaluate, [1, 5, 3]).result())
