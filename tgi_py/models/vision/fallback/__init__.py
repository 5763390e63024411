"""Images for the vision models that transformers runs: Idefics 1 and 2, Mllama and Llama 4."""
