"""The Django project of `beside_django`. BENCH_SYSTEM and BENCH_DSN choose its task queue and its database."""
