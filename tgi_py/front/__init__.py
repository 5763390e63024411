"""The front process: APIs, tokenizer, scheduler and shard supervision. It never imports torch."""
