-- A process that freezes in the middle of this transaction must not hold its locks for longer than it holds its jobs.
SELECT set_config('idle_in_transaction_session_timeout', $1::integer::text, true),
       -- The step's function has returned, and the database's own timeouts must not undo its work.
       set_config('lock_timeout', '0', true), set_config('statement_timeout', '0', true)
