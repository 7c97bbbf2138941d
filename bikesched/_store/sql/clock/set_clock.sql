SELECT setval('bikesched_test_clock', (extract(epoch FROM $1::timestamptz) * 1e6)::bigint)
