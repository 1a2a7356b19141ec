"""Globals that are one object in the script are one object in a call."""

from executor import Pool

DEFAULTS = {"depth": 3}
active = DEFAULTS
PROFILES = [DEFAULTS, {"depth": 3}]


def chosen():
    return active


def compare():
    return chosen() is DEFAULTS, [profile is active for profile in PROFILES]


with Pool(1) as pool:
    print([pool.submit(compare).result() for _ in range(2)])
