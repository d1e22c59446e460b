"""Reports how far a download has come, in place of the hub client's bars."""

from collections.abc import Callable
from typing import Any

# Hears the bytes that have arrived and their total, on any thread. If it raises, the download ends.
OnProgress = Callable[[int, int], None]


def reporting_bar(on_progress: OnProgress) -> Any:
    """Gives a class for the client's `tqdm_class`. The client makes several bars, of which some count bytes."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            self._counts_bytes, self._done = options.get("unit") == "B", 0
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self._done += int(n or 0)
            if self._counts_bytes:
                on_progress(self._done, int(self.total or 0))

    return Bar
