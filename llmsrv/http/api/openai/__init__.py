"""OpenAI's dialect, one file for each of its APIs that generates."""
