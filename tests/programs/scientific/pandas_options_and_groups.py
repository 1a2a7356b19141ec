"""Calls summarise groups with the options from the top of the script."""

import pandas as pd

from executor import Pool

pd.set_option("display.precision", 1)
pd.options.display.float_format = "{:.1f} kg".format
SALES = pd.DataFrame({"shop": ["a", "b", "a", "b"], "mass": [1.26, 2.51, 3.77, 4.02]})


def show(group):
    return group.to_string()


def share(group):
    return round(group["mass"].sum() / SALES["mass"].sum(), 2)


with Pool(1) as pool:
    groups = [group for _, group in SALES.groupby("shop")]
    print(*pool.map(show, groups), sep="\n")
    print(list(pool.map(share, groups)))
