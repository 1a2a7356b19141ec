import logging

log = logging.getLogger(__name__)
log.setLevel(logging.INFO)
log.addHandler(logging.FileHandler("importer.log"))


def load(name):
    log.info("loading %s", name)
