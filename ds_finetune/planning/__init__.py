"""How this hardware carries out a request."""
