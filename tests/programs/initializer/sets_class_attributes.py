"""A classmethod that is the initializer sets attributes of its class."""

from executor import Pool


class Scorer:
    threshold = 0.5
    words = ["default"]

    @classmethod
    def prepare(cls, threshold):
        cls.threshold = threshold
        cls.words = ["loaded"]
        cls.ready = True

    def score(self, value):
        return value > self.threshold, self.words, self.ready


with Pool(1, initializer=Scorer.prepare, initargs=(0.9,)) as pool:
    print(list(pool.map(Scorer().score, [0.7, 0.95])), Scorer.threshold)
