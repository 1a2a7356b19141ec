"""What calls print without a flush or a newline is out by the end of shutdown."""

import sys

from executor import Pool


def work(n):
    print(n, end=" ")
    sys.stdout.write("é ")


with Pool(1) as pool:
    list(pool.map(work, range(3)))
print("end")
