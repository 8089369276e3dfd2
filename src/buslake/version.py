VERSION = "0.2.0"
"""Stored views are rebuilt when this changes, so a release that alters any view must raise it."""
