"""A pipeline on arrays of 100 MB. They go from job to job, and never enter this process."""

import resource

import numpy

import sexton

SAMPLES = 12_500_000


def record(seed):
    return numpy.random.default_rng(seed).normal(loc=5, size=SAMPLES)


def centre(signal):
    return signal - signal.mean()


def mix(signals):
    return sum(signals) / len(signals)


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


with sexton.Pool() as pool:
    before = peak_mib()
    centred = [pool.submit(centre, pool.submit(record, seed)) for seed in range(2)]
    variance = pool.submit(numpy.var, pool.submit(mix, centred))
    print(f"The mix of two signals has a variance of {variance.result():.2f}")
    print(f"This process has grown by {peak_mib() - before:.0f} MiB")
