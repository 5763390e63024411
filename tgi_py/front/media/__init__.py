"""Images in requests: fetched, decoded and resized, with the tokens that stand for them."""
