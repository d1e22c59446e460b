"""The web page: its files, its WebSocket and the rendering of what it shows. The messages are internal."""
