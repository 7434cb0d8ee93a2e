#!/usr/bin/env bash
# From labelled criteria to an exported judge that writes its rubric: a grader, a cold start, GRPO and the export.
#   DATA=labelled_answers.jsonl OUT=runs/criteria run_scripts/criteria_to_judge.sh
# DATA may also be a folder from `rubric-rm grade`. PAIRS gives GRPO your own preferences, in place of those that the
# criteria's points decide. MODEL is the model to start from, and GRADER one that has had the first stage already.
# COLD_START_ROWS and GRPO_ROWS shorten or lengthen those stages. Flags and the run scripts' other variables go to every
# training run. The same command resumes.
source "$(dirname "$0")/common.sh"

rubric_rm() { python -m rubric_rm "$@"; }
seed=${SEED:-0}
flags=("$@")

# RECIPE MODEL DATA STAGE [ROWS]
train() {
    (
        MODEL= DATA=$3 OUT=$OUT/$4 MAX_SAMPLES=${5:-${MAX_SAMPLES:-}} SEED=$seed
        source "$scripts/common.sh"
        own=("${supervised_settings[@]}")
        [[ $4 != grpo ]] || own=(--data "$DATA" --out "$OUT" "${rl_settings[@]}")
        rubric_rm train "$1" ${2:+--model "$2"} "${own[@]}" ${flags[@]+"${flags[@]}"}
    )
    stop_if_rehearsal "${flags[*]:-}"
}

# A small model learns to judge pairs much sooner once it can grade one response.
if [[ -z ${GRADER:-} ]]; then
    rubric_rm prepare-grader "$DATA" --mode token --validation 0 --seed "$seed" --out "$OUT/grader_data"
    train grader_token "${MODEL:-}" "$OUT/grader_data" grader
fi
rubric_rm prepare-traces "$DATA" --format rubric-compact --seed "$seed" --out "$OUT/traces"
train criteria_sft "${GRADER:-$OUT/grader/model}" "$OUT/traces" cold_start "${COLD_START_ROWS:-}"
# One pair in four comes with a rubric. Without those, GRPO would make the judge forget how to follow one.
pairs=${PAIRS:-$OUT/traces/preferences.jsonl}
[[ $pairs == *::* ]] || pairs+=::
rubric_rm prepare "$pairs,weight=3" "$OUT/traces/by_criterion.jsonl" --format rubric-compact --both-orders \
    --validation 0 --seed "$seed" --out "$OUT/pairs"
train criteria_grpo "$OUT/cold_start/model" "$OUT/pairs" grpo "${GRPO_ROWS:-}"
rubric_rm export "$OUT/grpo" --out "$OUT/judge"
