"""A turn's life around its flow: admission, ending, pausing, handing over, and finding it again."""
