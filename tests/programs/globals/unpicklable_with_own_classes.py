"""A function that needs a lock takes, returns and raises the script's own classes."""

import threading
from dataclasses import dataclass

from executor import Pool

guard = threading.Lock()


@dataclass
class Account:
    balance: int


class Overdrawn(Exception):
    pass


def withdraw(account, amount):
    with guard:
        if not isinstance(account, Account) or amount > account.balance:
            raise Overdrawn(amount)
        return Account(account.balance - amount)


def main():
    with Pool(1) as pool:
        print(pool.submit(withdraw, Account(10), 3).result() == Account(7))
        print(isinstance(pool.submit(withdraw, Account(10), 30).exception(), Overdrawn))


if __name__ == "__main__":
    main()
