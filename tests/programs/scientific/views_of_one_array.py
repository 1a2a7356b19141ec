"""Globals that are views of one array share its memory in a call too."""

import numpy as np

from executor import Pool

state = np.zeros(4)
pos, vel = state[:2], state[2:]


def run(v):  # sets all that it reads, so it depends on no earlier call
    state[:] = 0
    vel[:] = v
    pos[:] += vel
    return state.tolist()


with Pool(1) as pool:
    print(list(pool.map(run, [1, 2])))
