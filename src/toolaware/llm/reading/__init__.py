"""Reading calls, reasoning and JSON out of what a model wrote."""
