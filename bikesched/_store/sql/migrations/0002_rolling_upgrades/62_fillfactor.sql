ALTER TABLE bikesched_jobs SET (fillfactor = 50);
