ALTER TABLE bikesched_recurrences ADD COLUMN IF NOT EXISTS changed_in xid8;
