"""One node: it runs the attempts that it is given, and reports how they end."""
