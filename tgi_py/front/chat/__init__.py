"""Chat templates, which turn a conversation into the model's prompt."""
