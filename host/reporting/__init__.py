"""Runs and bundles, told to people."""

from host.reporting.page import write_report

__all__ = ["write_report"]
