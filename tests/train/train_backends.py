"""Compile backends of a user's own."""

graphs = []
keywords = []


def counting(graph, inputs):
    graphs.append(graph)
    return graph.forward


def with_keywords(graph, inputs, **given):
    keywords.append(given)
    return graph.forward


def doubling(graph, inputs):
    return lambda *args: [2 * output for output in graph(*args)]
