"""The streams' part in forgetting and in repairing."""
