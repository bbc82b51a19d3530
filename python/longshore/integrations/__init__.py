"""Longshore inside other projects, with no change to them."""

from longshore.integrations._counters import Totals

__all__ = ["Totals"]
