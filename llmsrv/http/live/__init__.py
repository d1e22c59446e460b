"""The web page's WebSocket, and the rendering of what it shows. Internal: it changes with the page."""
