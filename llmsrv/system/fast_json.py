"""The one import of orjson. pyproject.toml says why one system gets a fork of it."""

import sys

if sys.platform == "linux" and sys.version_info[:2] == (3, 15):
    import meteorjson as orjson
else:
    import orjson  # noqa: TID251

__all__ = ["orjson"]
