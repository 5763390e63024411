"""The one decoder and its layers."""
