"""What the tests share: databases, a faulty network, real processes and waiting."""
