"""OpenAI's API over HTTP. `app.py` has the routes, and is the place to start reading."""
