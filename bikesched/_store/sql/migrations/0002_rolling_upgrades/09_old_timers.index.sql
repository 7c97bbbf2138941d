DROP INDEX bikesched_jobs_timers;
