"""A result leaves the client's class as it was, whatever the call did to the worker's."""

from executor import Pool

LABEL = "first"


class Sample:
    made = 0

    def __init__(self):
        Sample.made += 1

    def label(self):
        return LABEL


method = Sample.label
with Pool(1) as pool:
    samples = [pool.submit(Sample).result() for _ in range(3)]
LABEL = "second"
print(Sample.made, Sample.label is method, [sample.label() for sample in samples])
