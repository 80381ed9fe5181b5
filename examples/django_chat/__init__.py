"""A chat endpoint in a Django site. Start with views.py."""
