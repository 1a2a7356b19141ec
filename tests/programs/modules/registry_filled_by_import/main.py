"""A plugin that the script imports only for its effect is registered in calls."""

import formats
import gzip_format  # noqa: F401

from executor import Pool

with Pool(1) as pool:
    print(pool.submit(formats.known).result())
