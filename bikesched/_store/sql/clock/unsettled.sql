SELECT id, name, state, run FROM bikesched_jobs
WHERE state = 'running' OR name = ANY ($1) AND (lane IS NOT NULL OR wake_at <= bikesched_now())
ORDER BY state = 'running' DESC, id LIMIT 10
