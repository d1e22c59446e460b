"""Who holds which pages of the KV cache. Bookkeeping only: it tells the backend what to move, and touches no device."""
