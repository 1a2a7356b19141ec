"""`python -m sexton` is the `sexton` command."""

from sexton.cli.main import main

main()
