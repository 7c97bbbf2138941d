-- Version 1 did not mark the keys that a merge by unique key gave to another job, and so left them when it deleted that
-- job. Those orphans are deleted here, and the others are marked.
WITH batch AS (
    SELECT k.digest, j.id IS NULL AS orphan,
           k.digest IS DISTINCT FROM substr(sha256(convert_to(j.name || E'\t' || j.idempotency_key, 'UTF8')), 1, 16) AS merged
    FROM (SELECT * FROM bikesched_idempotency_keys WHERE digest > decode(coalesce($1::text, ''), 'hex')
          ORDER BY digest LIMIT 5000) k
    LEFT JOIN bikesched_jobs j ON j.id = k.job_id
), deleted AS (
    DELETE FROM bikesched_idempotency_keys WHERE digest = ANY (ARRAY(SELECT digest FROM batch WHERE orphan))
), marked AS (
    UPDATE bikesched_idempotency_keys SET merged = true
    WHERE digest = ANY (ARRAY(SELECT digest FROM batch WHERE merged AND NOT orphan))
)
SELECT encode(digest, 'hex') FROM batch ORDER BY digest DESC LIMIT 1
