"""Replay: `script` reads a recording, `setup` and `effects` answer from it, and `run` and `report` compare."""
