"""One function for each model family, from its config.json to a `DecoderSpec`."""
