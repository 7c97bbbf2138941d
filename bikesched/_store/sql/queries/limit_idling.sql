-- A process that freezes in the middle of this transaction must not hold its locks for longer than it holds its jobs.
SELECT set_config('idle_in_transaction_session_timeout', $1::integer::text, true)
