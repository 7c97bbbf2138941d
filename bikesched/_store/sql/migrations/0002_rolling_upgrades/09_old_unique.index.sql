DROP INDEX bikesched_jobs_unique;
