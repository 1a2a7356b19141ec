"""How an engine says that it failed."""


class EngineError(Exception):
    """Its text is shown to the user, so it should hold the engine's own words.

    A submit that fails with a `temporary` one is tried again. With `in_doubt`, the engine may yet
    act on the call, so the allocation is first looked for by its name.
    """

    temporary = in_doubt = False  # also of a subclass that has an `__init__` of its own

    def __init__(self, *args: object, temporary: bool = False, in_doubt: bool = False) -> None:
        super().__init__(*args)
        self.temporary = temporary or in_doubt
        self.in_doubt = in_doubt
