"""`Pool.map`. A **part** is one of its jobs: a single item, or a chunk of them.

input ─► `source` or `reader` ─► (`auto`) ─► `parts` ─► jobs ─► `results` ─► the caller

`plan` checks the arguments, and `group` makes the jobs a group. `ties` and `caller` decide whether
an input may be read on a thread, and after `map` has returned. `labels` names an item in an error,
and `progress` draws the bar.
"""
