"""Jobs that ship inside the package: `digits` for the demo, and `table` for `init`."""
