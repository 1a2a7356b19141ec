"""`python -m sexton` is the `sexton` command."""

try:
    from sexton.cli.main import main
except KeyboardInterrupt:
    raise SystemExit(130) from None

main()
