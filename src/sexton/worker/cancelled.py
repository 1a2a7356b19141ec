"""The exception that tells a function to stop."""


class Cancelled(BaseException):
    """Raised inside a job's function when it is cancelled or times out, so that it can clean up.

    It is not an `Exception`, so `except Exception` lets it pass, while `finally` and `with` run.
    """

    __module__ = "sexton"
