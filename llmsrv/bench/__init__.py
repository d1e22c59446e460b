"""`llmsrv bench` puts load on any OpenAI-compatible server, and reports how the server did."""
