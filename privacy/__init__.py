"""Fixed point, masks, shares, identities, noise and accounting. No I/O."""
