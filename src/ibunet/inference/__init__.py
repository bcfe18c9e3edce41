"""From a scan to its mask."""
