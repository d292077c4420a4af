"""Finding a checkpoint, reading it, and choosing the device and the dtype that it runs in."""
