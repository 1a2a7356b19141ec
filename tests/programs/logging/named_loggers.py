"""Each logger's level, handlers and propagation hold for records from calls."""

import logging
from pathlib import Path

from executor import Pool

logging.basicConfig(filename="root.log", level=logging.DEBUG, format="%(name)s %(message)s")
logging.getLogger("chatty").setLevel(logging.ERROR)
audit = logging.getLogger("audit")
audit.addHandler(logging.FileHandler("audit.log"))
audit.propagate = False


def work():
    logging.getLogger("chatty.part").warning("dropped")
    logging.getLogger("chatty.part").error("kept")
    logging.getLogger("other").debug("detail")
    audit.info("only in the audit")
    return audit.isEnabledFor(logging.DEBUG)


with Pool(1) as pool:
    print(pool.submit(work).result())
print(Path("root.log").read_text(), Path("audit.log").read_text())
