"""Carries a script or notebook to workers, whose own `__main__` begins empty.

Clients and workers both come here. Stored calls and results name the functions of `rebuild`, so
those keep their names and arguments.
"""
