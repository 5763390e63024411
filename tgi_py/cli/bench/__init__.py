"""`tgi-py bench`: times any server that has OpenAI's streamed completions."""
