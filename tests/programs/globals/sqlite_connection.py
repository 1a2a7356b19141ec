"""A function queries a global sqlite connection that the top of the script filled."""

import sqlite3

from executor import Pool

db = sqlite3.connect(":memory:")
db.execute("create table city (name, people)")
db.executemany("insert into city values (?, ?)", [("Oslo", 700), ("Bergen", 290)])


def people(name):
    return db.execute("select people from city where name = ?", [name]).fetchone()[0]


if __name__ == "__main__":
    with Pool(1) as pool:
        print(list(pool.map(people, ["Bergen", "Oslo"])))
