"""The command line: flags become Settings, and Settings a running server."""
