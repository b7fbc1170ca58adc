"""Stock inference runtimes, and the slot filling that makes them train."""

ENGINES = ("onnx",)
"""Each has a module here, whose `load(program)` gives a `Session`."""
