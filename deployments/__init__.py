"""Deployments of the flows: what `buslake serve` registers."""
