"""logging.disable and captureWarnings hold in calls."""

import logging
import warnings
from pathlib import Path

from executor import Pool

logging.basicConfig(filename="app.log", level=logging.DEBUG, format="%(name)s")
logging.disable(logging.INFO)
logging.captureWarnings(True)


def work():
    logging.getLogger("quiet").info("dropped")
    logging.getLogger("loud").error("kept")
    warnings.warn("logged instead", stacklevel=1)


with Pool(1) as pool:
    pool.submit(work).result()
print(Path("app.log").read_text())
