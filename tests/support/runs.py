"""What the tests of `sexton run` share."""

from support.cli import sexton

DAEMON = "(trap '' TERM; setsid sleep 600 &)"


def output(line, *more, **given):
    """The stdout of a run that went well, and so had nothing to say."""
    result = sexton(f"run {line}", *more, **given)
    assert (result.returncode, result.stderr) == (0, b"")
    return result.stdout


def complaints(result):
    return result.stderr.decode().splitlines()
