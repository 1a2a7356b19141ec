"""The exception that tells a function to stop."""


class Cancelled(BaseException):
    """Raised in a job's function by SIGTERM: on a cancel or a timeout, before the grace period.

    It is no `Exception`, so `except Exception` lets it pass, while `finally` and `with` run.
    """

    __module__ = "sexton"
