"""What `run` and `submit` share: advice on the flags of GNU parallel, and `--dry-run`."""

import math
import os
import re

import click

from sexton.cli.inputs import Plan
from sexton.cli.output import printer, status
from sexton.client.commands import SubmitMaker
from sexton.contain import capacity
from sexton.model.units import printable

# What to type in place of a flag that sexton lacks.
_ADVICE = {
    "--pipe --pipepart --pipe-part --block --round-robin": (
        "jobs get no stdin; cut the input into files with split, and give those as values"
    ),
    "-X -m --xargs -n --max-args -N --max-replace-args -L -l --max-lines": (
        "each job takes one value; make rows of several with xargs -n, or use --table"
    ),
    "--colsep --col-sep -C --header --csv --skip-first-line": (
        "use --table FILE, whose first row names the columns"
    ),
    "-a --arg-file": "put :::: FILE after the command",
    "--link --xapply": "put :::+ between the lists",
    "--joblog --resume --resume-failed --retry-failed": "use run --state DIR",
    "--results --files": "use --stdout PATH for each job's output, or list --csv for a table",
    "--halt --halt-on-error": "use --max-fails N",
    "-I -i --replace --rpl --plus": "the placeholders are fixed; --literal turns them off",
    "-q --quote": "leave it out, as words stay as they are without --shell",
    "-d --delimiter": "use -0, with tr to make the delimiter a NUL",
    "-S --sshlogin --sshloginfile --slf": "use run --pilot ssh --pilot-host HOST",
    "--transfer --transferfile --basefile --return --trc --cleanup": "use --send and --fetch",
    "--workdir --wd": "use --cwd DIR",
    "-P --max-procs": "use run -j N",
    "--memfree": "use --memory SIZE",
    "--dryrun -t --verbose": "--dry-run prints the commands",
    "--tagstring --tag-string": "use run --tag",
    "--bar --eta --progress": "leave it out, as run shows a progress bar on a terminal",
    "-u --ungroup --line-buffer --linebuffer --lb": "a job's output is printed when it ends",
    "--will-cite --no-notice --gnu --group -r --no-run-if-empty": "leave it out",
    "-j --jobs -k --keep-order --tag": "it is a flag of run, and not of submit",
}


class AdvisingCommand(click.Command):
    allow_interspersed_args = False  # the flags after the command are its own

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            for flags, advice in _ADVICE.items():
                if error.option_name in flags.split():
                    problem = f"this command lacks GNU parallel's {error.option_name}"
                    raise click.UsageError(f"{problem}; {advice}") from None
            raise


def jobs(text: str | None) -> str | None:
    """Works out a -j that counts from the CPUs, as 50%, +2 and -1 do. It is at least 1."""
    found = re.fullmatch(r"([-+][0-9]{1,9})|([0-9]{1,9}(?:\.[0-9]+)?)%", (text or "").strip())
    if not found:
        return text
    cpus = capacity.cpus()
    count = cpus + int(found[1]) if found[1] else math.ceil(cpus * float(found[2]) / 100)
    return str(max(1, count))


def print_commands(plan: Plan, maker: SubmitMaker) -> None:
    """Each as a line that a shell would run to the same effect. Raises InputError."""
    try:
        maker.check_program(plan.program)
    except ValueError as error:  # the real run may be on another machine
        status.say(str(error))
    on_terminal = os.isatty(1)
    for item in plan.items:
        line = item.quoted()
        try:
            printer.write(1, os.fsencode(printable(line) if on_terminal else line) + b"\n")
        except BrokenPipeError:
            os._exit(status.CLOSED_PIPE)
