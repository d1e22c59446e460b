"""The engine as the event loop sees it. This is the only asynchronous code below `http`."""
