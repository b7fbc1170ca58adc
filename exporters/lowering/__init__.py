"""Rewriting a traced graph into the operations that a runtime is quickest at."""
