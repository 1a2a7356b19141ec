REGISTRY = {}


def register(function):
    REGISTRY[function.__name__] = function
    return function


@register
def total(values):
    return sum(values)


def evaluate(values):
    return {name: function(values) for name, function in REGISTRY.items()}
