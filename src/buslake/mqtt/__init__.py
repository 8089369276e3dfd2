""".metadata trial files: ingest, typed tables and MQTT replay."""
