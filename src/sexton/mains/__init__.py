"""The main functions of sexton's own processes, which put controllers and agents together."""
