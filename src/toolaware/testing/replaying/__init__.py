"""Replay: `script` reads a recording, `cast` and `turn` answer from it, and `run` and `report` compare."""
