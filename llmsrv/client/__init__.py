"""How `llmsrv bench` and `llmsrv top` reach a server."""
