"""Settings, request types and errors: the words that every other package shares."""
