"""Speculative decoding: proposers of draft tokens, and the policy that decides which to verify."""
