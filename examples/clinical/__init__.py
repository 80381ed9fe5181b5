"""A clinical assistant in a FastAPI app. NOT FOR CLINICAL USE. Start with app.py."""
