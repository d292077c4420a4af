"""`decodelab bench --against`: the same calls on two checkouts, timed in pairs."""
