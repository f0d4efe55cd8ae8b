"""`--train async`: each replica steps by itself, and a pool averages its weights now and then."""
