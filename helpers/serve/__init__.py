"""An OpenAI-compatible server over the engine. Importing this package imports the web framework."""

from helpers.serve.running import serving

__all__ = ["serving"]
