"""`llmsrv bench` and `llmsrv top` reach a server through this package."""
