"""Neutron streams from Kafka."""
