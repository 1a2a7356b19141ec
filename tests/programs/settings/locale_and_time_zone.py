"""The locale and the time zone that the script chose hold in calls."""

import locale
import os
import time

from executor import Pool

locale.setlocale(locale.LC_ALL, "C.UTF-8")
os.environ["TZ"] = "EST5"
time.tzset()


def describe():
    return locale.setlocale(locale.LC_TIME), time.strftime("%H:%M %Z", time.localtime(0))


with Pool(1) as pool:
    print(pool.submit(describe).result())
