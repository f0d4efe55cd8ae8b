"""Bounds that clients and servers both work from."""

import os

CEILING_S = 3600.0  # the longest that anyone waits for a live peer: a hung kernel still has a heartbeat
HOST_MEMORY_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
