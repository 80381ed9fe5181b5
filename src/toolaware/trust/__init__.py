"""What may run, judged from where each text came from. Nothing here does I/O or knows of a turn."""
