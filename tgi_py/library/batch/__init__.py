"""Runs a file of requests in OpenAI's batch format, and resumes a run that was interrupted."""
