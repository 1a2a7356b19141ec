"""A method that the script patched into json's encoder is used by calls."""

import datetime
import json

from executor import Pool

json.JSONEncoder.default = lambda self, value: value.isoformat()


def encode(day):
    return json.dumps({"day": datetime.date(2024, 1, day)})


with Pool(1) as pool:
    print(list(pool.map(encode, [1, 2])))
