"""OpenAI's request bodies and replies, translated to and from ours. Nothing here knows about files or HTTP."""
