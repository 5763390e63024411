"""Vision towers and their projectors: from config.json to a spec, a tensor layout and memory."""
