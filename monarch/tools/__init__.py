"""Helpers for finding and naming hosts."""
