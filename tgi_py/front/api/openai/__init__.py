"""OpenAI's API, apart from any transport."""
