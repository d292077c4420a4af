"""What lesson 10's cases and mistakes both use."""

SLOTS = 12
