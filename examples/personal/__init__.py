"""A personal assistant over a WebSocket. Start with app.py."""
