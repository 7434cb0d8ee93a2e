#!/usr/bin/env bash
# From labelled criteria to an exported judge that writes its rubric: a grader, a cold start, GRPO and the export.
#   DATA=labelled_answers.jsonl OUT=runs/criteria run_scripts/criteria_to_judge.sh
# DATA may also be a folder from `rubric-rm grade`. PAIRS gives GRPO your own preferences, in place of those that the
# criteria's points decide. MODEL is the model to start from, and GRADER one that has had the first stage already.
# COLD_START_ROWS and GRPO_ROWS shorten or lengthen those stages. The same command resumes.
source "$(dirname "$0")/common.sh"

rubric_rm() { python -m rubric_rm "$@"; }
seed=${SEED:-0}

# A small model learns to judge pairs much sooner once it can grade one response.
if [[ -z ${GRADER:-} ]]; then
    rubric_rm prepare-grader "$DATA" --mode token --validation 0 --seed "$seed" --out "$OUT/grader_data"
    rubric_rm train grader_token ${MODEL:+--model "$MODEL"} --data "$OUT/grader_data" --out "$OUT/grader" \
        --train.seed "$seed"
fi
rubric_rm prepare-traces "$DATA" --format rubric-compact --seed "$seed" --out "$OUT/traces"
rubric_rm train criteria_sft --model "${GRADER:-$OUT/grader/model}" --data "$OUT/traces" --out "$OUT/cold_start" \
    --train.seed "$seed" ${COLD_START_ROWS:+--data.max_samples "$COLD_START_ROWS"}
# One pair in four comes with a rubric. Without those, GRPO would make the judge forget how to follow one.
pairs=${PAIRS:-$OUT/traces/preferences.jsonl}
[[ $pairs == *::* ]] || pairs+=::
rubric_rm prepare "$pairs,weight=3" "$OUT/traces/by_criterion.jsonl" --format rubric-compact --both-orders \
    --validation 0 --seed "$seed" --out "$OUT/pairs"
rubric_rm train criteria_grpo --model "$OUT/cold_start/model" --data "$OUT/pairs" --out "$OUT/grpo" \
    --train.seed "$seed" ${GRPO_ROWS:+--data.max_samples "$GRPO_ROWS"}
rubric_rm export "$OUT/grpo" --out "$OUT/judge"
