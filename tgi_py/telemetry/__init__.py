"""What the server says about itself: logs, metrics and spans."""
