"""A filter, a formatter and a level of the script's own, set by dictConfig, apply to calls."""

import logging
import logging.config
from pathlib import Path

from executor import Pool

TRACE = 5
logging.addLevelName(TRACE, "TRACE")


class NoSecrets(logging.Filter):
    def filter(self, record):
        return "secret" not in record.getMessage()


class Upper(logging.Formatter):
    def format(self, record):
        return f"{record.levelname} {record.getMessage().upper()}"


logging.config.dictConfig(
    {
        "version": 1,
        "filters": {"clean": {"()": NoSecrets}},
        "formatters": {"upper": {"()": Upper}},
        "handlers": {
            "file": {
                "class": "logging.FileHandler",
                "filename": "app.log",
                "filters": ["clean"],
                "formatter": "upper",
            }
        },
        "root": {"level": TRACE, "handlers": ["file"]},
    }
)


def work(text):
    logging.getLogger("app").log(TRACE, "saw %s", text)


with Pool(1) as pool:
    list(pool.map(work, ["a plan", "a secret"]))
print(Path("app.log").read_text())
