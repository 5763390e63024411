"""The routes of embedders, rerankers and classifiers: OpenAI's, TEI's, Cohere's and LoRAX's."""
