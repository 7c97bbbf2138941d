-- A process that freezes in the middle of this transaction must not hold its locks for longer than it holds its jobs.
SELECT set_config('idle_in_transaction_session_timeout',
                  least(ceil($1::float8 * 1000), 2147483647)::integer::text, true)
