"""Importing this gives the last release today's names, for benchmarks that reach inside."""

import sys
from importlib import import_module
from importlib.util import find_spec

_MODULES = {
    "sexton.client.blocking": "sexton.client.remote",
    "sexton.client.serialize.context": "sexton.client.context",
    "sexton.model.tasks": "sexton.model.jobs",
    "sexton.protocol": "sexton.model",
    "sexton.store.state_dir": "sexton.client.remote",
}

if not find_spec("sexton.protocol"):
    sys.modules |= {now: import_module(then) for now, then in _MODULES.items()}
    from sexton import model
    from sexton.client import context, remote
    from sexton.model import messages, nodes, requests
    from sexton.wire import connection

    model.agent, model.client = messages, requests
    nodes.AgentId, nodes.NodeInfo = nodes.Agent, nodes.Offer
    context.ContextCache, remote.BlockingClient = context.Surroundings, remote.Remote
    connection.MessageStream = connection.Connection
