"""Evaluation: `cases` are read and judged, `run` plans for each, and `report` gives the figures."""
