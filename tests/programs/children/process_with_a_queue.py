"""A call starts a Process of the script's own class, and reads its answer from a queue."""

import multiprocessing

from executor import Pool


class Squarer(multiprocessing.Process):
    def __init__(self, n, answers):
        super().__init__()
        self.n, self.answers = n, answers

    def run(self):
        self.answers.put(self.n**2)


def isolated(n):
    answers = multiprocessing.Queue()
    child = Squarer(n, answers)
    child.start()
    answer = answers.get()
    child.join()
    return answer, child.exitcode


if __name__ == "__main__":
    with Pool(1) as pool:
        print(list(pool.map(isolated, [3, 4])))
