"""A connection that the first call opens into a global serves the later ones."""

import sqlite3

from executor import Pool

_connection = None


def connection():
    global _connection
    if _connection is None:
        _connection = sqlite3.connect(":memory:")
        _connection.execute("create table seen (name)")
    return _connection


def insert(name):
    connection().execute("insert into seen values (?)", [name])


def count():
    return connection().execute("select count(*) from seen").fetchone()[0]


with Pool(1) as pool:
    list(pool.map(insert, "abc"))
    print(pool.submit(count).result())
