"""The background loops of a consumer, and its membership of a Kafka group."""
