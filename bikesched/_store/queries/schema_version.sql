SELECT coalesce(max(version), 0) FROM bikesched_migrations
