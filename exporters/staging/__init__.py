"""Passes that fit a traced step into less memory. They read only the graph, and know nothing of any architecture.

An engine may reorder or merge the nodes of one program, but not those of two. So a step is cut into stages that run in
turn, and what passes between them is all that stays in memory.
"""
