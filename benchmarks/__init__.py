"""Races bikesched against its Python peers on one PostgreSQL server. Run `python -m benchmarks --help`.

server.py, process.py    a fresh database and a fresh process, for any suite of measurements
systems/                 one adapter for each system, with its tuning
trial.py, workloads.py   one measurement, and the workloads written once for all systems
race.py, results.py      the interleaved rounds, and what they yield
table.py, chart.py       the results as Markdown and as SVG
"""
