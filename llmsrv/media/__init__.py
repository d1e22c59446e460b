"""Images: reading their files, and resizing and tiling them for a tower."""
