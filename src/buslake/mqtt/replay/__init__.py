"""From a trial to an MQTT broker."""
