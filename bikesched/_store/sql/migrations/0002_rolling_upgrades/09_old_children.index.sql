DROP INDEX bikesched_jobs_children;
