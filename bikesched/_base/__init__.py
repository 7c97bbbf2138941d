"""What every layer uses: errors, argument checks, backoff and starting tasks."""
