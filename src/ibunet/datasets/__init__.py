"""Cases, their labels, and the checks that they pass before training."""
