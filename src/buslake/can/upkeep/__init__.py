"""The CAN logs' part in forgetting and in repairing."""
