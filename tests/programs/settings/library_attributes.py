"""What the script set in tempfile, mimetypes and calendar holds in calls."""

import calendar
import mimetypes
import os
import tempfile

from executor import Pool

os.mkdir("scratch")
tempfile.tempdir = os.path.abspath("scratch")
mimetypes.add_type("text/x-reads", ".reads")
calendar.setfirstweekday(calendar.SUNDAY)


def describe():
    return (
        os.path.basename(tempfile.gettempdir()) == "scratch",
        mimetypes.guess_type("a.reads")[0],
        calendar.monthcalendar(2024, 1)[0],
    )


with Pool(1) as pool:
    print(pool.submit(describe).result())
