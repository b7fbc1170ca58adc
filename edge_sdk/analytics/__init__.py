"""Federated analytics: private statistics of devices' columns, from a few one-round jobs whose updates are counts."""
