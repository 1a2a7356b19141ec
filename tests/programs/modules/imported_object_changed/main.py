"""A settings object that the script imported and changed has those changes in calls."""

from executor import Pool
from settings import settings

settings.epochs = 50
settings.layers.append(16)


def plan():
    return settings.epochs, settings.layers


with Pool(1) as pool:
    print(pool.submit(plan).result())
