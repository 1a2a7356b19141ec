"""Gives a program its `Pool`: sexton's if the variable EXECUTOR is "sexton", or else the peer's."""

import os

if os.environ["EXECUTOR"] == "sexton":
    from sexton import Pool
else:
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    def Pool(max_workers, *, mp_context=None, import_main=False, **keywords):
        """Forks, unless asked to import the script or given another context."""
        default = multiprocessing.get_context("spawn" if import_main else "fork")
        return ProcessPoolExecutor(max_workers, mp_context or default, **keywords)
