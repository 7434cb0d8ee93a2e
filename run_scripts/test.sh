#!/usr/bin/env bash
# Installs, then runs the tests. Flags go to pytest: `-m "not slow"` leaves out those that start Ray.
set -euo pipefail
cd "$(dirname "$0")/.."

RUBRIC_RM_DEVICE=cpu run_scripts/setup.sh dev
# A Ray run spends most of its time importing, on one core, and takes about 5 GB.
exec .venv/bin/python -m pytest --numprocesses auto --maxprocesses 2 --dist worksteal "$@"
