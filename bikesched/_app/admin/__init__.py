"""The operator's API: `bikesched.admin`."""
