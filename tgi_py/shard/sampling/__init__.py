"""From logits to tokens: penalties, grammar masks, sampling and logprobs."""
