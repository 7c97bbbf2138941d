"""One mixed workload on real processes, under every fault we can make, checked against a ledger.

    servers    PostgreSQL, its standby and PgBouncer
    ledger     what callers and handlers saw, in files
    workload   the handlers
    traffic    the callers
    nodes      the processes that run the handlers
    stage      all of that for one scenario
    checker    compares the ledger with the tables
    scenarios  the faults

Run it with `python -m tests.stress`.
"""
