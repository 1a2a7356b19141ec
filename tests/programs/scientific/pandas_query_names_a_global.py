"""With import_main, a query finds a global that the function names only in text."""

import pandas as pd

from executor import Pool

MINIMUM = 20


def adults(people):
    return people.query("age >= @MINIMUM")["age"].tolist()


if __name__ == "__main__":
    with Pool(1, import_main=True) as pool:
        print(pool.submit(adults, pd.DataFrame({"age": [10, 20, 30]})).result())
