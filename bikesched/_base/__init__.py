"""What every layer uses: errors, argument checks, backoff, starting tasks, and parsing and wording text."""
