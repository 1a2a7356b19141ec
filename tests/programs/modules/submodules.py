"""A call reaches submodules through the package that the script imported them with."""

import email.utils
import urllib.parse
import xml.etree.ElementTree

from executor import Pool


def parse():
    return (
        xml.etree.ElementTree.fromstring("<a b='1'/>").attrib,
        urllib.parse.quote("a b"),
        email.utils.parseaddr("Ann <ann@example.org>"),
    )


with Pool(1) as pool:
    print(pool.submit(parse).result())
