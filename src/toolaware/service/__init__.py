"""A turn's life around its flow: its id, its lease, pausing, handing over, and finding it again."""
