"""What a client shows of its calls: metrics and profiles."""
