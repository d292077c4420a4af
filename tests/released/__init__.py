"""What each release offered and stored, in a folder a release, and the tests that today's code still honours it."""
