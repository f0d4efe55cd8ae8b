"""A checkpoint's files, on the hub or in a folder, read as transformers would read them."""
