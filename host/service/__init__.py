"""The aggregation service: jobs served to real devices over HTTP."""
