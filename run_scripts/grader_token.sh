#!/usr/bin/env bash
# Runs rubric_rm/training/recipes/grader_token.yaml. OpenRLHF's supervised trainers do not use Ray.
#   DATA=datasets/grader OUT=runs/grader_token run_scripts/grader_token.sh [more flags]
source "$(dirname "$0")/common.sh"

exec python -m rubric_rm train grader_token "${supervised_settings[@]}" "$@"
