"""KV on disk: the file format, the disk tier and the folder of slot files."""
