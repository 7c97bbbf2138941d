"""Steps within limits: getting room, paying for it, and `RetryAfter`."""
