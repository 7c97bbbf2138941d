-- No row if there is no such index. A concurrent build that was cut short leaves an invalid one.
SELECT i.indisvalid AS valid FROM pg_index i WHERE i.indexrelid = to_regclass($1::text)
