"""The lessons on the versions that Colab has. `python -m tests.colab` runs them."""
