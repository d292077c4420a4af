"""What lesson 15 supplies: a decode step, and ways to count it, trace it, record it and run it by tiles."""
