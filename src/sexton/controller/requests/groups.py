"""Answers what clients ask about groups. No answer takes longer for a larger group."""

from sexton.controller import views
from sexton.controller.requests import selections
from sexton.controller.requests.context import ReadContext
from sexton.journal.interface import PAGE
from sexton.protocol.client import ListGroups


def list_groups(ctx: ReadContext, query: ListGroups) -> views.View:
    """`groups` is empty only at the end. `size` is the last position of the last of them."""
    if query.name is None:
        records = ctx.journal.groups(query.after, PAGE)
    else:
        records = [selections.find_group(ctx, query.name)]
    return {
        "groups": [views.group(ctx.cluster, each) for each in records],
        "next": (records[-1].first_origin, records[-1].name) if records else query.after,
        "size": records[-1].size if records else 0,
    }
