"""The trials' part in forgetting and in repairing."""
