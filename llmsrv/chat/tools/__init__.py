"""Shows a model the whole schema of each tool, whatever its template prints."""
