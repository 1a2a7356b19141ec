"""The client catches the script's exceptions by class, with their attributes and notes."""

from executor import Pool


class PipelineError(Exception):
    pass


class BadRow(PipelineError):
    def __init__(self, row, reason):
        super().__init__(row, reason)
        self.row = row

    def __str__(self):
        return f"row {self.row} is bad"


def check(row):
    error = BadRow(row, "short")
    error.add_note("while checking")
    raise error


with Pool(1) as pool:
    try:
        pool.submit(check, 7).result()
    except PipelineError as error:
        print(type(error) is BadRow, error, error.args, error.row, error.__notes__)
