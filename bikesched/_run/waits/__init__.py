"""Steps that call no function, and that the database settles: sleeps, events and plain records."""
