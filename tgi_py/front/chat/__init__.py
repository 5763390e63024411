"""The chat layer: a conversation becomes a prompt and a grammar, and the output becomes events.

`format.ChatFormat` ties it together for one model. It knows no API dialect.
"""
