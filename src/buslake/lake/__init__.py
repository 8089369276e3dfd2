"""Storage, commits and the catalog. This package knows nothing of CAN, MQTT or Kafka."""
