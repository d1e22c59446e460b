"""One module for each of `llmsrv`'s commands."""
