"""Where model files come from: the Hub, S3, a mirror of the Hub in S3, or a local folder."""
