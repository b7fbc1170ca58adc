"""One module for each engine, with `SUFFIX` and `emit(graph, max_batch) -> bytes`."""
