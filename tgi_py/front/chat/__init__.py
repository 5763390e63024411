"""From a conversation to the model's prompt."""
