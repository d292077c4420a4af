"""What lesson 03's cases and mistakes both use."""

from helpers.course.checks.chat_templates.reference import Messages


def always_kept(messages: Messages) -> Messages:
    return [message for message in messages[:-1] if message["role"] == "system"] + messages[-1:]
