"""Text generation over HTTP, with continuous batching."""
