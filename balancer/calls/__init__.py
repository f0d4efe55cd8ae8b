"""Who gets each call: measuring, choosing, retrying and splitting."""
