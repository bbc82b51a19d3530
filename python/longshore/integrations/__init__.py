"""Longshore inside other projects, with no change to them."""
