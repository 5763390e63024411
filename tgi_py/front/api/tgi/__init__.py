"""The native generation API of TGI and LoRAX, independent of the transport."""
