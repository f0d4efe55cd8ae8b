"""How a server finds out that it gives wrong results, and keeps them from its clients."""
