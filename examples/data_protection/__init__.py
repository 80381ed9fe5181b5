"""A data-protection assistant in a Django site. Start with assistant.py."""
