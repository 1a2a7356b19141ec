"""A table keyed by objects finds the objects that other globals hold."""

from executor import Pool


class Node:
    def __init__(self, name):
        self.name, self.edges = name, []


NODES = {name: Node(name) for name in "abc"}
for source, target in ["ab", "bc", "ca"]:
    NODES[source].edges.append(NODES[target])
WEIGHT = {node: index for index, node in enumerate(NODES.values())}
START = NODES["a"]


def weight_after(steps):
    node = START
    for _ in range(steps):
        node = node.edges[0]
    return WEIGHT[node], node is NODES[node.name]


with Pool(2) as pool:
    print(list(pool.map(weight_after, range(5))))
