"""The routes. Each dialect translates its wire format to the engine's one Request, and the events back."""
