"""The routes that watch and manage the server: slots, the KV pool and metrics."""
