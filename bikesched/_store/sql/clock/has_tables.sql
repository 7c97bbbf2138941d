SELECT to_regclass(quote_ident(current_schema()) || '.bikesched_jobs') IS NOT NULL AS present
