"""A function and a method that the script patched into a module are used by calls."""

import weather

from executor import Pool


def offline_fetch(city):
    return len(city)


weather.fetch = offline_fetch
weather.Report.unit = lambda self: "F"
with Pool(1) as pool:
    print(list(pool.map(weather.forecast, ["Lima", "Quito"])))
