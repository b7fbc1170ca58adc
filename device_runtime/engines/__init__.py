"""Stock inference runtimes, and the slot filling that makes them train."""
