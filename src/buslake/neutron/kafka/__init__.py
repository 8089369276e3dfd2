"""Reading topics: which ones, from where, and what was lost."""
