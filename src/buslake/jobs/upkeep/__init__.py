"""The jobs that look after a lake."""
