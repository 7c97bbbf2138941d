"""Races bikesched against its Python peers on one machine. Run `python -m benchmarks --help`.

server.py, process.py                a fresh database and a fresh process, for any suite of measurements
contest.py                           what a row of the results is made from
systems/                             one adapter for each system, with its tuning
restate_server.py                    the server of the one adapter that does not use PostgreSQL
trial.py, workloads.py               one measurement, and the workloads written once for all adapters
conversations.py, streaming.py       those of them on messages and on streams
beside_celery.py, beside_django.py   the contests in which each system starts workers by its own command
race.py, results.py                  the interleaved rounds, and what they yield
table.py, chart.py                   the results as Markdown and as SVG
"""
