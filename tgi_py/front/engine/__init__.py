"""The engine: it takes requests, runs the step loop, and streams tokens back."""
