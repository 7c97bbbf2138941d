"""The public objects: `Bikesched`, its handles, admin and the blocking face."""
