"""The generation API of TGI and LoRAX, apart from any transport."""
