"""Running modules on the device, and what that leaves in its memory."""
